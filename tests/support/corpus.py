"""Published models, found through DINFER_CORPUS: a folder with a manifest.json."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ.get("DINFER_CORPUS", "/nonexistent")).resolve()


@cache
def manifest():
    path = FOLDER / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else {"models": [], "known_answers": []}


def require():
    if not manifest()["models"]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("no model corpus: set DINFER_CORPUS to its folder")


def entry(name):
    require()
    return next(model for model in manifest()["models"] if model["name"] == name)


def path(name):
    return FOLDER / entry(name)["file"]


def sample(name):
    require()
    return FOLDER / "samples" / name


def names(suffix=""):
    """For `parametrize`. With no corpus there is one case, which skips or fails as it asks for its model."""
    return [model["name"] for model in manifest()["models"] if model["name"].endswith(suffix)] or ["absent"]


def random_inputs(name, tensors, seed=0):
    """Valid random values for the inputs `tensors` (each with a name, dtype and shape) of a corpus model."""
    model, rng = entry(name), np.random.default_rng(seed)
    inputs = {}
    for info in tensors:
        shape = model.get("tested_shapes", {}).get(info.name, [dim or 1 for dim in info.shape])
        if info.name in model.get("fixed_inputs", {}):
            value = np.full(shape, model["fixed_inputs"][info.name])
        elif info.dtype.kind == "f":
            value = rng.uniform(-1, 1, shape)
        elif info.dtype.kind == "b":
            value = rng.random(shape) < 0.2
        else:
            limits = np.iinfo(info.dtype)
            value = rng.integers(*model.get("integer_input_range", (limits.min, limits.max + 1)), shape)
        inputs[info.name] = np.asarray(value, info.dtype)
    return inputs
