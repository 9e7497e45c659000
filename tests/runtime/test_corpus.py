import pytest

import dinfer
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, own_engine


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", corpus.names())
def test_every_model_gives_its_own_engines_answer(name, stages):
    with dinfer.load(corpus.path(name), stages=stages, threads=1) as model:
        assert {partition.backend for partition in model.plan.partitions} <= {"litert", "onnxruntime"}
        assert len(model.plan.stages) == stages or "of the 3 stages asked for" in model.plan.notes[0]
        compare = assert_identical if name.endswith(".tflite") else assert_close
        for seed in range(2):  # a second run shows whether the first left state behind
            inputs = corpus.random_inputs(name, model.inputs, seed)
            compare(model.run(inputs), own_engine(corpus.path(name), inputs))
