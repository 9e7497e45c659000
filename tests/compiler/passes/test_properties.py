"""Optimizing and cutting never change an answer."""

import os
from collections import Counter

import numpy as np
import pytest

import dinfer
from dinfer.ir.dialects.files import read_model
from tests.compiler.passes.cases import inputs_for
from tests.compiler.passes.random_graphs import RandomGraph
from tests.compiler.passes.random_halves import in_float32, random_halves
from tests.support.engines import assert_close, assert_identical, own_engine

EFFORT = int(os.environ.get("DINFER_EFFORT", "1"))
GRAPHS = 150 * EFFORT
EVERY_LAYER = 100  # as a number of stages
EXTREMES = {
    "not finite": np.float32([np.nan, np.inf, -np.inf, -np.inf]),
    # Short of overflow, where the order of a sum or of a folded scaling would decide.
    "huge and tiny": np.float32([1e30, -1e30, 1e-38, -1e-45, 0, -0.0]),
}
REWRITES = (
    "merge common subexpressions",
    "drop broadcasts",
    "form clamps",
    "move transposes",
    "merge transposes",
    "transposes to reshapes",
    "merge reshapes",
    "fold pads",
    "fold batch norms",
)


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
def test_random_graphs_keep_their_answers(tmp_path, dialect):
    fired = Counter()
    for seed in range(GRAPHS):
        (folder := tmp_path / str(seed)).mkdir()
        path = RandomGraph(dialect, seed).write(folder)
        inputs, names = inputs_for(path), {layer.name for layer in read_model(path).layers}
        # Cuts show whether the rewritten tensors are described rightly.
        with dinfer.load(path, threads=1, stages=1 + seed % 3) as model:
            exact = dialect == "tflite" and "fold batch norms" not in model.plan.rewrites
            try:
                (assert_identical if exact else assert_close)(model.run(inputs), own_engine(path, inputs))
            except Exception as error:
                error.add_note(f"seed {seed}, after {dict(model.plan.rewrites)}")
                raise
        fired.update(model.plan.rewrites.keys())
        left = model.plan.graph.layers
        assert len({layer.name for layer in left}) == len(left)
        assert {name for layer in left for name in layer.origins} <= names
        assert names == {x.name for x in left if x.name in names or not x.origins}.union(
            *model.plan.rewrites.values()
        )
    assert min(fired[name] for name in REWRITES) >= 10, fired


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
@pytest.mark.parametrize("kind", EXTREMES)
def test_extreme_values_with_a_cut_before_every_layer(tmp_path, dialect, kind):
    for seed in range(25 * EFFORT):
        (folder := tmp_path / str(seed)).mkdir()
        path, rng = RandomGraph(dialect, seed).write(folder), np.random.default_rng(seed)
        x = inputs_for(path)["x"]
        inputs = {"x": np.where(rng.random(x.shape) < 0.2, rng.choice(EXTREMES[kind], x.shape), x)}
        expected = own_engine(path, inputs)
        for stages in (1, EVERY_LAYER):
            with dinfer.load(path, threads=1, stages=stages) as model:
                try:
                    assert_close(model.run(inputs), expected)
                    assert not model.degraded
                except AssertionError as error:
                    error.add_note(f"seed {seed}, in {stages} stages, after {dict(model.plan.rewrites)}")
                    raise


def test_float16_graphs_keep_the_range_that_the_engine_gives_them(tmp_path):
    """Cut or not, the answer is the engine's, whether or not that loses a value to float16."""
    kept_in_range = 0
    for seed in range(60 * EFFORT):
        (folder := tmp_path / str(seed)).mkdir()
        path, inputs = random_halves(folder, seed)
        expected = own_engine(path, inputs)
        kept_in_range += agree(expected, in_float32(path, inputs))
        for settings in ({}, {"stages": EVERY_LAYER}, {"stages": 2}, {"backends": "reference"}):
            with dinfer.load(path, threads=1, **settings) as model:
                assert agree(model.run(inputs).values(), expected), (seed, settings)
    assert kept_in_range >= 20


def agree(actual, expected):
    """Up to a few roundings to float16."""
    pairs = zip(actual, expected, strict=True)
    return all(np.allclose(want, got, 2**-8, 0, equal_nan=True) for got, want in pairs)
