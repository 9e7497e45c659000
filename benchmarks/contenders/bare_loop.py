"""`python -m contenders.bare_loop MODEL INPUTS.npz` runs the engine for as many seconds as each line says.

It answers with its runs a second, their median in ms, and the CPU's ms for each.
"""

import json
import statistics
import sys
import time

import numpy as np

from contenders.engine import open_engine


def main(model: str, inputs_file: str) -> None:
    engine, inputs = open_engine(model), dict(np.load(inputs_file))
    engine(inputs)
    print("ready", flush=True)
    for line in sys.stdin:
        cpu_before, times = time.process_time(), [time.perf_counter()]
        end = times[0] + float(line)
        while times[-1] < end:
            engine(inputs)
            times.append(time.perf_counter())
        cpu, runs = time.process_time() - cpu_before, np.diff(times)
        figures = len(runs) / runs.sum(), statistics.median(runs) * 1000, cpu / len(runs) * 1000
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
