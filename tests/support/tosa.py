"""Tries a rule of a lowering to TOSA: Arm's model runs what it builds, and the format's own engine judges."""

import os
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from dinfer.backend.environments import interpreter_for
from dinfer.compiler.lowering import CannotLower, find_lowering, lower
from dinfer.compiler.lowering.fixed_shapes import with_input_shapes
from dinfer.errors import BackendError
from dinfer.ir.dialects import write_model
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Weight
from dinfer_workers.backends.tosa import TosaBackend
from dinfer_workers.backends.tosa.engine import Program, ReferenceModel
from tests.support.engines import assert_close, own_engine
from tests.support.processes import run as run_command


def tosa_python():
    """The interpreter that has tosa-tools. Without one the test skips, or fails if CI=true."""
    try:
        return interpreter_for(TosaBackend) or sys.executable
    except BackendError as error:
        return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@cache
def arm_model():
    return ReferenceModel(tosa_python(), threads=1)


def arm_tool(name, *arguments):
    """One of Arm's commands, which must succeed."""
    result = run_command(*arguments, command=Path(tosa_python()).with_name(name))
    assert result.returncode == 0, result.stdout + result.stderr


def validate(path):
    """Has Arm's MLIR tools hold a file to the letter of the specification, which the model does not."""
    target = "specification_version=1.0 level=8k profiles=pro_int,pro_fp extensions=int16,doubleround"
    arm_tool("tosa-translate", "--deserialize", path, "-o", text := path.with_suffix(".mlir"))
    arm_tool("tosa-opt", text, f"--tosa-attach-target={target}", "--tosa-validate=strict-op-spec-alignment")


def refusals(graph):
    """As a worker would answer, to whom large weights read as zeros."""
    blank = {name: Weight(None, 0, w.length) for name, w in graph.constants.items() if not w.is_small}
    return find_lowering(graph.dialect, "tosa").refusals(
        replace(graph, constants={**graph.constants, **blank})
    )


def refusal(graph):
    """The reason for the one layer that is refused. Support and lowering must agree on it."""
    with pytest.raises(CannotLower) as raised:
        lower(graph, "tosa")
    assert raised.value.reasons == refusals(graph)
    (reason,) = raised.value.reasons.values()
    return reason


def lowered(graph, feeds=None):
    assert refusals(graph) == {}
    return lower(with_input_shapes(graph, {name: x.shape for name, x in (feeds or {}).items()}), "tosa")


def operators(graph, origin=None):
    """Each TOSA operator with its result's shape: of the whole source graph, or only of one of its layers."""
    target = lowered(graph)
    layers = [layer for layer in target.layers if origin is None or origin in layer.origins]
    return [(layer.op_type, target.tensors[layer.outputs[0]].shape) for layer in layers]


def run(graph, feeds):
    """The outputs in order. It takes about a millisecond, since the lowering is done in this process."""
    return arm_model().run(Program(lowered(graph, feeds)), feeds)


def check(graph, feeds, steps=1, share_of_peak=1e-5):
    """Against onnxruntime, or LiteRT's reference kernels. Quantized results may be `steps` apart."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(graph, path := Path(folder) / f"model.{graph.dialect}")
        expected = own_engine(path, feeds, reference_kernels=True)
        graph = read_model(path)
        actual = run(graph, feeds)
    for name, got, want in zip(graph.outputs, actual, expected, strict=True):
        if graph.tensors[name].quantization and want.dtype.kind in "iu":
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got.astype(np.int64), want.astype(np.int64), rtol=0, atol=steps)
        else:
            assert_close([got], [np.asarray(want)], share_of_peak)


def check_op(op, **bounds):
    """For a `SingleOp`."""
    check(op.graph, op.feeds, **bounds)
