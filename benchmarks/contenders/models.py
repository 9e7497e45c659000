"""The models, with valid inputs and the engine's answers to them."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from contenders.engine import Tensors, open_engine

MINILM, SMALLEST = "minilm_1x16", "mnist_opset8"
IN_THE_MEANS = ("mlperf_vww_int8", "st_mobilenet_v2_035_f32", "mobilenet_v2_224_int8", MINILM)
# One that takes next to no time, one that takes batches of small inputs, and one with an answer of 5.5 MB.
OTHERS = (SMALLEST, "magika_v3_3", "deeplabv3_257_f32")
_SAMPLES = 32


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    samples: list[Tensors]
    """Unlike requests of one row each. The first is the one that is timed."""
    answers: list[Tensors]
    has_free_batch: bool


def find(name: str) -> Model:
    rng = np.random.default_rng(0)
    if name == MINILM:
        from measuring import MINILM as SOURCE

        from dinfer.ir.dialects.hub import download

        path, has_free_batch = download(SOURCE), True
        samples = [_sentence(rng) for _ in range(_SAMPLES)]
    else:
        if "DINFER_CORPUS" not in os.environ:
            sys.exit(f"{name} is in the corpus: set DINFER_CORPUS to its folder.")
        folder = Path(os.environ["DINFER_CORPUS"]).resolve()
        manifest = json.loads((folder / "manifest.json").read_text())
        entry = next(each for each in manifest["models"] if Path(each["name"]).stem == name)
        path, inputs = folder / entry["file"], entry["inputs"]
        has_free_batch = not any(isinstance(info["shape"][0], int) for info in inputs + entry["outputs"])
        samples = [{x["name"]: _noise(rng, x["dtype"], x["shape"]) for x in inputs} for _ in range(_SAMPLES)]
    engine = open_engine(str(path))
    return Model(name, path, samples, [engine(sample) for sample in samples], has_free_batch)


def _sentence(rng: np.random.Generator) -> Tensors:
    ids = rng.integers(1000, 20000, (1, 16))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _noise(rng: np.random.Generator, dtype: str, shape: list[int | str]) -> np.ndarray:
    """Whole numbers are bytes: pixels, or the contents of a file."""
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    values = rng.uniform(-1, 1, sizes) if dtype.startswith("float") else rng.integers(0, 256, sizes)
    return values.astype(dtype)
