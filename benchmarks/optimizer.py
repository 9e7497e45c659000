"""Whether the optimizer makes the tuned engines faster or slower.

    python benchmarks/optimizer.py [PART_OF_A_NAME ...]

Each model runs optimized and with `optimize=False`, on one thread. The two take turns, and the figure is the
median ratio of their CPU times, so other work on the machine matters little. A model that no rewrite touches
is not timed. Models come from the hub and, if it is set, from the folder DINFER_CORPUS. It exits with 1 if
the optimizer makes one slower.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from measuring import models

import dinfer

# Two loads of the same graph differ by a few percent, with where their weights fall in memory.
MOST_RATIO = 1.05
LOADS = 4
SECONDS_PER_LOAD = 1.0
SECONDS_PER_TURN = 0.005


def cpu_seconds_per_run(model: dinfer.Model, inputs: dict[str, np.ndarray]) -> float:
    model.run(inputs)  # the other side has just emptied the caches
    start, runs = time.process_time(), 0
    while (spent := time.process_time() - start) < SECONDS_PER_TURN:
        model.run(inputs)
        runs += 1
    return spent / runs


def take_turns(path: Path, inputs: dict[str, np.ndarray]) -> list[dict[bool, float]]:
    """For each turn, the time with and without the optimizer."""
    turns = []
    for load in range(LOADS):
        order = (True, False) if load % 2 else (False, True)
        loaded = {optimize: dinfer.load(path, threads=1, optimize=optimize) for optimize in order}
        end = time.process_time() + SECONDS_PER_LOAD
        while time.process_time() < end:
            turns.append({optimize: cpu_seconds_per_run(model, inputs) for optimize, model in loaded.items()})
        for model in loaded.values():
            model.close()
    return turns


def main() -> None:
    print(f"{'Model':<40}{'Layers':>12}{'Plain ms':>11}{'Optimized':>11}{'Ratio':>8}")
    slower = False
    for name, path, inputs in models():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        with dinfer.load(path, optimize=False) as plain, dinfer.load(path) as optimized:
            layers = f"{len(plain.plan.graph.layers)} -> {len(optimized.plan.graph.layers)}"
        if not optimized.plan.rewrites:
            print(f"{name:<40}{layers:>12}  not rewritten", flush=True)
            continue
        turns = take_turns(path, inputs)
        before, after = (statistics.median(turn[side] for turn in turns) * 1000 for side in (False, True))
        ratio = statistics.median(turn[True] / turn[False] for turn in turns)
        verdict = "  SLOWER" if ratio > MOST_RATIO else ""
        slower |= bool(verdict)
        print(f"{name:<40}{layers:>12}{before:11.3f}{after:11.3f}{ratio:8.3f}{verdict}", flush=True)
    sys.exit(slower)


if __name__ == "__main__":
    main()
