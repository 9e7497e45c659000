"""TFLite models on onnxruntime, against the bare LiteRT interpreter.

    DINFER_CORPUS=path/to/corpus python benchmarks/lowering.py [PART_OF_A_NAME ...]

The two take turns on one thread. The figure is the ratio of their median times, and for a float vision
model it has a target. A model that does not run wholly on onnxruntime is left out.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from measuring import Row, bare_engine, medians_ms, models, report

import dinfer

MOST_RATIO = 1.5
SECONDS_PER_MODEL = 2.0


def is_float_vision(model: dinfer.Model) -> bool:
    """One colour image in, and nothing quantized."""
    first, *others = model.inputs
    is_image = not others and first.dtype == np.float32 and len(first.shape) == 4 and first.shape[3] == 3
    return is_image and not any(info.quantization for info in model.plan.graph.tensors.values())


def rows() -> Iterator[Row]:
    for name, path, inputs in models():
        if path.suffix != ".tflite" or (sys.argv[1:] and not any(part in name for part in sys.argv[1:])):
            continue
        with dinfer.load(path, backends=["onnxruntime", "litert"], threads=1) as model:
            if any(partition.backend != "onnxruntime" for partition in model.plan.partitions):
                continue
            sides = partial(model.run, inputs), bare_engine(path, inputs)
            ours, theirs = medians_ms(*sides, seconds=SECONDS_PER_MODEL)
            target = MOST_RATIO if is_float_vision(model) else None
        yield f"{name}, onnxruntime / LiteRT", f"{ours:.3f} / {theirs:.3f} ms", ours / theirs, target


if __name__ == "__main__":
    report(rows())
