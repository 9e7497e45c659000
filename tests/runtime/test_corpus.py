import pytest

import dinfer
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, own_engine
from tests.support.models import minilm, minilm_inputs


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", corpus.names())
def test_every_model_gives_its_own_engines_answer(name, stages):
    with dinfer.load(corpus.path(name), stages=stages, threads=1) as model:
        assert {partition.backend for partition in model.plan.partitions} <= {"litert", "onnxruntime"}
        assert len(model.plan.stages) == min(stages, len(model.plan.graph.layers))
        compare = assert_identical if name.endswith(".tflite") else assert_close
        for seed in range(2):  # a second run shows whether the first left state behind
            inputs = corpus.random_inputs(name, model.inputs, seed)
            compare(model.run(inputs), own_engine(corpus.path(name), inputs))


def test_minilm_is_cut_at_the_ends_of_its_blocks():
    path = minilm()
    with dinfer.load(path, stages=3, shapes={"input_ids": (1, 128)}) as model:
        assert [round(stage.cost_share, 1) for stage in model.plan.stages] == [0.3] * 3
        large = [name for name, size in model.plan.typical_bytes.items() if size > 1000]
        assert large == [f"/encoder/layer.{block}/output/LayerNorm/Add_1_output_0" for block in (1, 3)]
        for inputs in (minilm_inputs(1, 128), minilm_inputs(3, 7)):
            assert_close(model.run(inputs), own_engine(path, inputs))
