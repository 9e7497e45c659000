"""Where products round to int8, the last bit counts, so these compare a decoder's steps exactly."""

import contextlib

import numpy as np
import onnx
import pytest

from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.generation.local import open_decoder
from dinfer.serving.generation.steps import Steps
from tests.support.decoders import VOCABULARY, export, greedy

PROMPTS = [[5, 6, 7], [8], [9, 10, 11, 12, 13]]


@pytest.fixture(scope="module")
def rounding(tmp_path_factory):
    """Its logits are the last block's hidden state, as no product that could differ by rows comes after."""
    folder = export(tmp_path_factory.mktemp("rounding"), blocks=3)
    model = onnx.load(folder / "model.onnx")
    *others, last = model.graph.node
    for node in others:
        if node.op_type == "MatMulNBits":
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(VOCABULARY) % 61, "columns"))
    last.CopyFrom(onnx.helper.make_node("Gather", [last.input[0], "columns"], ["logits"], axis=2))
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("stages", [1, 3])
def test_other_streams_in_a_step_change_no_bit(rounding, stages):
    settings = LoadSettings().overridden({"threads": 1, "fallback": False, "stages": stages})

    def logits(*batches):
        with contextlib.closing(Steps(executor, routed, generation.decoder)) as steps:
            for slot, prompt in enumerate(PROMPTS):
                steps.run([slot], [prompt], [(0, 1, 0)])
            runs = [steps.run(x, [[20]] * len(x), [(0, 1, 0)] * len(x), "logits") for x in batches]
        return np.concatenate(runs)

    with open_decoder(rounding, settings) as (executor, routed, generation):
        alone = logits([0], [1], [2])
        np.testing.assert_array_equal(logits([0, 1, 2]), alone)
    assert alone[:, 0].argmax(1).tolist() == [greedy(rounding, [*each, 20], 1)[0] for each in PROMPTS]
