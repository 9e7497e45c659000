"""`auto` against each model's own engine, which is given the file as it is.

    DINFER_CORPUS=path/to/corpus python benchmarks/auto.py [PART_OF_A_NAME ...]

Each stateless model that takes its engine 1 ms or more is tuned afresh twice: with the accuracy check as it
is, and with a looser tolerance. Then the three take turns on one thread. A figure is the engine's median time
over that of `auto`, so more is better.
"""

import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from measuring import bare_engine, medians_ms, models

import dinfer
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model

LEAST_MS = 1.0
LEAST_RATIO, AIM = 0.95, 1.15
LOOSER = 0.25
SECONDS_PER_MODEL = 6.0


def wanted_models() -> Iterator[tuple[str, Path, dict[str, np.ndarray]]]:
    for name, path, inputs in models():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        graph = read_model(path)
        if get_dialect(graph.dialect).keeps_state(graph):
            continue
        try:
            (milliseconds,) = medians_ms(bare_engine(path, inputs), seconds=0.05, runs_per_turn=1)
        except RuntimeError as error:
            print(f"{name} is left out, since its bare engine cannot run it: {str(error)[:60]!r}")
            continue
        if milliseconds >= LEAST_MS:
            yield name, path, inputs


def compare(path: Path, inputs: dict[str, np.ndarray]) -> tuple[float, list[tuple[float, str]]]:
    """The engine's time, and for each tolerance the ratio and what `auto` chose."""
    shapes = {name: array.shape for name, array in inputs.items()}
    load = partial(dinfer.load, path, backends="auto", threads=1, shapes=shapes)
    with contextlib.ExitStack() as cleanup:
        tuned = [cleanup.enter_context(load(tolerance=tolerance)) for tolerance in (None, LOOSER)]
        sides = bare_engine(path, inputs), *(partial(model.run, inputs) for model in tuned)
        bare, *times = medians_ms(*sides, seconds=SECONDS_PER_MODEL, runs_per_turn=2)
        return bare, [(bare / ours, choice_of(model)) for ours, model in zip(times, tuned, strict=True)]


def choice_of(model: dinfer.Model) -> str:
    plan = model.plan
    cuts = f" in {len(plan.partitions)} parts" * (len(plan.partitions) > 1)
    hurried = ", out of time" * any("--tune-seconds" in note for note in plan.notes)
    return "+".join(stage.backend for stage in plan.stages) + cuts + hurried


def main() -> None:
    print(f"{'Model':<40}{'Engine, ms':>11}   {'Checked':<48}Tolerance {LOOSER}")
    ratios = []
    for name, path, inputs in wanted_models():
        bare, found = compare(path, inputs)
        ratios.append([ratio for ratio, _ in found])
        cells = "".join(f"{f'{ratio:.2f}x {choice}':<48}" for ratio, choice in found)
        print(
            f"{name:<40}{bare:>11.2f}   {cells}{'MISSED' * (ratios[-1][0] < LEAST_RATIO)}".rstrip(),
            flush=True,
        )
    if not ratios:
        sys.exit("No model was compared.")
    checked, loosened = zip(*ratios, strict=True)
    means = (f"{statistics.geometric_mean(each):.2f}x" for each in (checked, loosened))
    print(f"{'Geometric mean':<54}{f'{next(means)}, aim {AIM}x':<48}{next(means)}")
    print(f"{'Worst':<54}{f'{min(checked):.2f}x, target {LEAST_RATIO}x':<48}{min(loosened):.2f}x")
    sys.exit(min(checked) < LEAST_RATIO)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["DINFER_CACHE"]:
        main()
