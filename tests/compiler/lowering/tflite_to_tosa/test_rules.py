"""Each rule on generated shapes and options, against LiteRT's reference kernels."""

import os
import zlib

import numpy as np
import pytest

from dinfer.compiler.lowering.tflite_to_tosa import LOWERING
from tests.compiler.lowering.tflite_to_tosa.generators import GENERATORS
from tests.support import tosa
from tests.support.draw import Draw

EFFORT = int(os.environ.get("DINFER_EFFORT", "1"))
"""Raise it after changing a rule, for so many times the draws."""


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: f"{generator.op} {generator.dtype}")
def test_rule(generator):
    for seed in range(generator.draws * EFFORT):
        rng = np.random.default_rng([seed, zlib.crc32(f"tosa {generator.op} {generator.dtype}".encode())])
        op = generator.make(Draw(rng, generator.dtype, powers_of_two=seed % 2), generator.op)
        try:
            tosa.check_op(op, steps=generator.steps)
        except Exception as error:
            error.add_note(f"seed {seed}: {op.graph.layers[0].attributes} {list(op.graph.tensors.values())}")
            raise


def test_every_rule_is_tested():
    assert {generator.op for generator in GENERATORS} | {"DENSIFY"} == set(LOWERING.rules)
