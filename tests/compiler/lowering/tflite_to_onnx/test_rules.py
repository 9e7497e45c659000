"""Each rule on generated layers, with fixed and with free sizes."""

import os
import zlib

import numpy as np
import pytest

from dinfer.compiler.lowering.tflite_to_onnx import LOWERING
from tests.compiler.lowering.tflite_to_onnx.judging import check, with_free_axes
from tests.support.draw import Draw
from tests.support.layer_generators import GENERATORS

EFFORT = int(os.environ.get("DINFER_EFFORT", "1"))
"""Raise it after changing a rule, for so many times the draws."""
DATA = {"CONV_3D_TRANSPOSE": "in2", "SCATTER_ND": "in1", "SPLIT": "in1", "TRANSPOSE_CONV": "in2"}
ELSEWHERE = """CUSTOM:Convolution2DTransposeBias CUSTOM:TFLite_Detection_PostProcess DENSIFY IF
    LOCAL_RESPONSE_NORMALIZATION LSTM RNN STABLEHLO_COMPOSITE UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN WHILE"""


def free_axes(op):
    """All of the data's, bar the channels. Where that is refused, the layer has to say that it is why."""
    name = DATA.get(op.graph.name, "in0")
    free = {name: range(op.feeds[name].ndim - 1)} if name in op.feeds else {}
    reason = LOWERING.refusals(with_free_axes(op.graph, free)).get("layer")
    assert reason is None or "free size" in reason
    return {} if reason else free


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: f"{generator.op} {generator.dtype}")
def test_rule(generator):
    for seed in range(generator.draws * EFFORT):
        rng = np.random.default_rng([seed, zlib.crc32(f"{generator.op} {generator.dtype}".encode())])
        op = generator.make(Draw(rng, generator.dtype, powers_of_two=rng.random() < 0.5), generator.op)
        try:
            free = free_axes(op) if seed % 2 else {}
            check(op.graph, [op.feeds], free, with_checker=seed % 4 == 1, steps=generator.steps)
        except Exception as error:
            error.add_note(f"seed {seed}: {op.graph.layers[0].attributes} {list(op.graph.tensors.values())}")
            raise


def test_every_rule_is_tested():
    assert {generator.op for generator in GENERATORS} | set(ELSEWHERE.split()) == set(LOWERING.rules)
