"""How many times slower the reference backend is than the tuned engines. Run it on an idle machine.

    python benchmarks/reference.py [PART_OF_A_NAME ...]

Models come from the hub and, if it is set, from the folder DINFER_CORPUS. Those that their engine runs in
under 1 ms are left out. The two sides take turns on one thread, and medians are compared. It exits with 1 if
a target is missed.
"""

import sys
from collections.abc import Iterator
from functools import partial

from measuring import MINILM_NAME, Row, bare_engine, medians_ms, models, report

import dinfer

TARGETS = {MINILM_NAME: 4, "mobilenet_v2_224_int8.tflite": 20}
TARGET_FOR_OTHERS = 50
SECONDS_PER_MODEL = 1.5


def ratios(wanted: list[str]) -> Iterator[Row]:
    for name, path, inputs in models():
        if wanted and not any(part in name for part in wanted):
            continue
        bare = bare_engine(path, inputs)
        if medians_ms(bare, seconds=0.1, runs_per_turn=1)[0] < 1:
            continue
        with dinfer.load(path, backends=["reference"], threads=1) as model:
            engine_ms, reference_ms = medians_ms(
                bare, partial(model.run, inputs), seconds=SECONDS_PER_MODEL, runs_per_turn=2
            )
        yield (
            f"reference / engine: {name}",
            f"{reference_ms:.1f} / {engine_ms:.2f} ms",
            reference_ms / engine_ms,
            TARGETS.get(name, TARGET_FOR_OTHERS),
        )


if __name__ == "__main__":
    report(ratios(sys.argv[1:]))
