"""The layers that the suite tries. Adding one is a line here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dinfer.ir.graph import Shape
from dinfer.testing.layers import expectations as expect

BATCH = 2
"""The first dimension of an input, where it has this size, is also tried as a free one."""

FLOAT = ("float32",)
BYTES = (*FLOAT, "int8", "uint8")
QUANTIZED = (*BYTES, "int16")
"""In the suite, these three integer types are always quantized, and int32 never is."""


@dataclass(frozen=True)
class LayerSpec:
    method: str
    """The network's."""
    variant: str
    expected: Callable[..., Any]
    """It takes the operands and the arguments, as the method does."""
    types: tuple[str, ...]
    inputs: tuple[Shape, ...]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    weights: Shape | None = None
    has_bias: bool = False
    is_positive: bool = False
    """Whether its last input must be."""
    rescales: bool = False
    """Whether a quantized result gets a scale of its own."""

    @property
    def name(self) -> str:
        return "_".join(filter(None, (self.method, self.variant)))

    @property
    def channel_axis(self) -> int:
        return 3 if self.method == "depthwise_conv2d" else 0


_IMAGE = (BATCH, 7, 6, 4)
_ROWS = (BATCH, 3, 5)
_UNEVEN = ((1, 0), (2, 1))


def _weighted(
    method: str, variant: str, data: Shape, weights: Shape, bias: bool = True, **arguments: Any
) -> LayerSpec:
    expected = getattr(expect, method)
    return LayerSpec(method, variant, expected, QUANTIZED, (data,), arguments, weights, bias, rescales=True)


def _pool(method: str, variant: str, **arguments: Any) -> LayerSpec:
    return LayerSpec(method, variant, getattr(expect, method), QUANTIZED, (_IMAGE,), arguments)


def _unary(method: str, expected: Callable[..., Any], types: tuple[str, ...], **fields: Any) -> LayerSpec:
    return LayerSpec(method, "", expected, types, (_ROWS,), **fields)


def _binary(method: str, types: tuple[str, ...], **fields: Any) -> list[LayerSpec]:
    expected = getattr(np, method)
    return [
        LayerSpec(method, "", expected, types, (_ROWS, _ROWS), **fields),
        LayerSpec(method, "broadcast", expected, types[:2], ((BATCH, 1, 5), (3, 1)), **fields),
    ]


def _reduce(kind: str, types: tuple[str, ...], rescales: bool = False) -> list[LayerSpec]:
    variants: dict[str, dict[str, Any]] = {"": {"axis": (1, 2), "keepdims": True}, "all": {}}
    return [
        LayerSpec(f"reduce_{kind}", name, getattr(np, kind), types, (_IMAGE,), arguments, rescales=rescales)
        for name, arguments in variants.items()
    ]


def _concat(*parts: Any, axis: int) -> Any:
    return np.concatenate(parts, axis)


def _reshape(x: Any, shape: Shape) -> Any:
    return x.reshape(shape)


_MOVABLE = (*QUANTIZED, "int32")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

LAYERS = (
    _weighted("conv2d", "", _IMAGE, (5, 3, 2, 4)),
    _weighted("conv2d", "pointwise", _IMAGE, (3, 1, 1, 4), bias=False),
    _weighted("conv2d", "same", _IMAGE, (3, 3, 3, 4), stride=2, padding="same"),
    _weighted("conv2d", "padded", _IMAGE, (3, 3, 3, 4), stride=(2, 1), padding=_UNEVEN),
    _weighted("conv2d", "dilated", _IMAGE, (3, 2, 3, 4), dilation=(3, 2), padding="same"),
    _weighted("conv2d", "grouped", _IMAGE, (6, 3, 3, 2)),
    _weighted("depthwise_conv2d", "", _IMAGE, (1, 3, 3, 4), padding="same"),
    _weighted("depthwise_conv2d", "multiplied", _IMAGE, (1, 2, 3, 8), stride=(1, 2)),
    _weighted("fully_connected", "", (BATCH, 12), (5, 12)),
    _weighted("fully_connected", "rows", _ROWS, (4, 5), bias=False),
    # Weights of this size have no values in a support query.
    _weighted("fully_connected", "large", (BATCH, 96), (48, 96)),
    _pool("max_pool2d", "", size=2),
    _pool("max_pool2d", "same", size=3, stride=2, padding="same"),
    _pool("max_pool2d", "padded", size=(2, 3), stride=1, padding=_UNEVEN),
    _pool("average_pool2d", "", size=(3, 2)),
    _pool("average_pool2d", "same", size=3, stride=2, padding="same"),
    _pool("average_pool2d", "padded", size=(2, 3), stride=1, padding=_UNEVEN),
    _pool("average_pool2d", "counting_padding", size=2, padding=1, count_padding=True),
    _unary("relu", lambda x: np.maximum(x, 0), QUANTIZED),
    _unary("relu6", lambda x: x.clip(0, 6), QUANTIZED, rescales=True),
    _unary("leaky_relu", lambda x, alpha: np.where(x < 0, alpha * x, x), QUANTIZED, arguments={"alpha": 0.2}),
    _unary("sigmoid", lambda x: 1 / (1 + np.exp(-x)), BYTES),
    _unary("tanh", np.tanh, BYTES),
    _unary("hard_swish", lambda x: x * (x + 3).clip(0, 6) / 6, BYTES, rescales=True),
    _unary("gelu", expect.gelu, BYTES, rescales=True),
    _unary("abs", np.abs, (*FLOAT, "int8", "int32")),
    _unary("negative", np.negative, (*FLOAT, "int32")),
    _unary("exp", np.exp, FLOAT),
    _unary("log", np.log, FLOAT, is_positive=True),
    _unary("sqrt", np.sqrt, FLOAT, is_positive=True),
    *(spec for name in ("add", "subtract", "multiply") for spec in _binary(name, _MOVABLE, rescales=True)),
    *_binary("divide", FLOAT, is_positive=True),
    *(spec for name in ("maximum", "minimum") for spec in _binary(name, _MOVABLE)),
    *(spec for name in _COMPARISONS for spec in _binary(name, (*FLOAT, "int32", "int8"))),
    *(spec for name in ("logical_and", "logical_or") for spec in _binary(name, ("bool",))),
    _unary("logical_not", np.logical_not, ("bool",)),
    *_reduce("sum", (*FLOAT, "int8", "int32"), rescales=True),
    *_reduce("mean", BYTES, rescales=True),
    *_reduce("max", BYTES),
    *_reduce("min", BYTES),
    _unary("softmax", expect.softmax, BYTES),
    LayerSpec("softmax", "middle", expect.softmax, BYTES, (_ROWS,), {"axis": 1}),
    _unary("quantize", np.asarray, QUANTIZED[1:], rescales=True),
    _unary("dequantize", np.asarray, QUANTIZED[1:]),
    LayerSpec("split", "", expect.split, _MOVABLE, (_IMAGE,), {"parts": 3, "axis": 2}),
    LayerSpec("split", "uneven", expect.split, BYTES, (_ROWS,), {"parts": [1, 4], "axis": -1}),
    LayerSpec("concat", "", _concat, _MOVABLE, (_ROWS, (BATCH, 4, 5)), {"axis": 1}),
    _unary("reshape", _reshape, (*_MOVABLE, "bool"), arguments={"shape": (5, -1)}),
    _unary("transpose", np.transpose, _MOVABLE, arguments={"axes": (2, 0, 1)}),
)
