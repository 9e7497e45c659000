"""Options that many of TFLite's operators have."""

import math

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.tables import rounded
from dinfer.compiler.lowering.tosa import TosaBuilder, Value
from dinfer.compiler.lowering.tosa.arithmetic import clamp
from dinfer.compiler.lowering.tosa.windows import Window
from dinfer.ir.dialects.tflite.windows import SAME
from dinfer.ir.graph import Layer, Shape

_VALID = 1
_FUSED_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}


def integers_of(builder: TosaBuilder, name: str, role: str) -> list[int]:
    """An operand that is an option in all but name, such as a list of axes."""
    values = builder.value_of(name, role)
    if values.dtype.kind not in "iu":
        raise ValueError(f"its {role} is {values.dtype}, not of integers")
    return list(values.ravel().tolist())


def axis_of(builder: TosaBuilder, name: str) -> int:
    (axis,) = integers_of(builder, name, "axis")
    return axis


def window_of(layer: Layer, x: Value, kernel: Shape) -> Window:
    options, axes = layer.attributes, "dhw"[-len(kernel) :]
    window = Window(
        kernel,
        stride=tuple(options[f"stride_{axis}"] for axis in axes),
        dilation=tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes),
        margins=[(0, 0)] * len(kernel),
    )
    if options["padding"] not in (SAME, _VALID):
        raise Refusal("its padding is neither SAME nor VALID")
    return window.same(x.shape[1:-1]) if options["padding"] == SAME else window


def activated(layer: Layer, x: Value) -> Value:
    """After the layer's fused activation. A quantized `x` has to carry the result's quantization."""
    code = layer.attributes.get("fused_activation_function", 0)
    if code not in _FUSED_BOUNDS:
        raise Refusal(f"its fused activation, number {code}, is not a clamp")
    return clamp_real(x, *_FUSED_BOUNDS[code])


def clamp_real(x: Value, low: float, high: float) -> Value:
    """Between real numbers, which become stored ones as LiteRT rounds them."""
    if x.quantization is None:
        return clamp(x, low, high)
    with np.errstate(over="ignore"):
        steps = np.array([low, high], np.float32) / np.float32(x.scale)
    return clamp(x, *(rounded(steps) + x.zero_point).tolist())
