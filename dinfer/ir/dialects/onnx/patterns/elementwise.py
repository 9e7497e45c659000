"""ONNX's answers about elementwise layers."""

from dataclasses import replace
from typing import Literal

import numpy as np

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.patterns import Store
from dinfer.ir.graph import Graph, Layer, Shape

# For each operator, the operator set from which it broadcasts as NumPy does.
_ELEMENTWISE = {
    op_type: since
    for since, op_types in {
        1: "Abs Cast Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg "
        "Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh",
        opsets.NUMPY_BROADCASTING: "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Mod Mul Or Pow "
        "Sub Where Xor",
        opsets.VARIADIC_BROADCASTING: "Max Mean Min Sum",
    }.items()
    for op_type in op_types.split()
}
_EXTREMA: dict[str, Literal["max", "min"]] = {"onnx.Max": "max", "onnx.Min": "min"}


def is_elementwise(graph: Graph, layer: Layer) -> bool:
    since = _ELEMENTWISE.get(layer.op_type)
    return since is not None and opsets.version(graph) >= since


def broadcast_target(graph: Graph, layer: Layer) -> Shape | None:
    return plain_integers(graph, layer.inputs[1]) if layer.op == "onnx.Expand" else None


def extremum(graph: Graph, layer: Layer) -> Literal["max", "min"] | None:
    return _EXTREMA.get(layer.op)


def as_clamp(
    graph: Graph, layer: Layer, source: str, limits: tuple[float, float], store: Store
) -> Layer | None:
    named = dict(zip(("min", "max"), limits, strict=True))
    clip = replace(layer, op="onnx.Clip", inputs=(source,), attributes={}, details={})
    if opsets.version(graph) < opsets.LIMITS_AS_OPERANDS:
        return replace(clip, attributes=named)
    operands = (store(f"{layer.outputs[0]}/{key}", np.array(v, np.float32)) for key, v in named.items())
    return replace(clip, inputs=(source, *operands))
