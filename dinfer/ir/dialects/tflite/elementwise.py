"""TFLite's answers about elementwise layers."""

from dataclasses import replace
from typing import Literal

import numpy as np

from dinfer.ir.dialects.patterns import Store
from dinfer.ir.dialects.tflite.moved_data import second_operand
from dinfer.ir.graph import Graph, Layer, Shape

UNARY = set(
    "ABS CAST CEIL COS ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT LOGISTIC NEG RELU RELU6 "
    "RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH".split()
)
# Not POW, which takes another path, and rounds otherwise, when its exponent is a single value.
BINARY = set(
    "ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM "
    "MINIMUM MUL NOT_EQUAL SQUARED_DIFFERENCE SUB".split()
)
_MOST_BROADCAST_AXES = 4  # what every one of those kernels can do
_EXTREMA: dict[str, Literal["max", "min"]] = {"tflite.MAXIMUM": "max", "tflite.MINIMUM": "min"}
# Not RELU_0_TO_1: XNNPACK runs MAXIMUM and MINIMUM but not that, and would have to stop for it.
_CLAMPS: dict[tuple[float, float], str] = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


def is_elementwise(graph: Graph, layer: Layer) -> bool:
    # Whether these pass on a NaN depends, in XNNPACK, on the axes along which an operand is broadcast.
    if layer.op in _EXTREMA and graph.tensors[layer.outputs[0]].dtype in (np.float16, np.float32):
        return False
    return layer.op_type in UNARY or layer.op_type in BINARY


def broadcast_target(graph: Graph, layer: Layer) -> Shape | None:
    target = second_operand(graph, layer) if layer.op == "tflite.BROADCAST_TO" else None
    if target is None or len(target) > _MOST_BROADCAST_AXES:
        return None
    # The int16 kernels use other arithmetic when they broadcast.
    return None if graph.tensors[layer.inputs[0]].dtype == np.int16 else target


def extremum(graph: Graph, layer: Layer) -> Literal["max", "min"] | None:
    return _EXTREMA.get(layer.op)


def as_clamp(
    graph: Graph, layer: Layer, source: str, limits: tuple[float, float], store: Store
) -> Layer | None:
    if limits not in _CLAMPS:
        return None
    return replace(layer, op=f"tflite.{_CLAMPS[limits]}", inputs=(source,), attributes={}, details={})
