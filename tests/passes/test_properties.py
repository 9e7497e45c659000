"""Optimizing never changes an answer."""

from collections import Counter

import pytest

import dinfer
from dinfer.dialects.files import read_model
from tests.passes.cases import inputs_for
from tests.passes.random_graphs import RandomGraph
from tests.support.engines import assert_close, assert_identical, own_engine

GRAPHS = 150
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
