"""What the named layers ask of their operands, in either dialect."""

import math
from collections.abc import Sequence

import numpy as np

from dinfer.compiler.network.arguments import Mismatch, Operand, dims, read_values, require
from dinfer.compiler.network.emitter import Emitter
from dinfer.ir.graph import Dim, Quantization, TensorInfo, format_shape


def alike(call: Emitter, *given: Operand) -> list[TensorInfo]:
    """Operands of one type. Plain values take that of the tensors among them."""
    leader = next((item for item in given if isinstance(item, TensorInfo)), None)
    operands = [call.operand(item, leader.dtype if leader else None) for item in given]
    for info in operands:
        call.admit(info)
        require(info.dtype == operands[0].dtype, "its operands differ in type")
        require(
            bool(info.quantization) == bool(operands[0].quantization),
            "only some of its operands are quantized; `constant` takes a quantization",
        )
        require(not info.quantization or info.quantization.axis is None, f"{info.name!r} has several scales")
    require(operands[0].quantization or not call.quantization, "its operands are not quantized")
    return operands


def single(call: Emitter, given: Operand) -> TensorInfo:
    return alike(call, given)[0]


def read_weights(call: Emitter, given: Operand, x: TensorInfo, rank: int) -> tuple[TensorInfo, Sequence[int]]:
    weights = call.operand(given, x.dtype)
    call.admit(weights)
    dims(weights, rank)
    if weights.static_shape is None or not all(weights.static_shape):
        raise Mismatch("its weights must have a fixed shape, and not be empty")
    require(weights.quantization or not x.quantization, "its weights must be quantized, as its input is")
    return weights, weights.static_shape


def read_bias(
    call: Emitter, given: Operand | None, x: TensorInfo, weights: TensorInfo, count: int
) -> TensorInfo | None:
    if given is None:
        return None
    if isinstance(given, TensorInfo) or x.quantization is None:
        bias = call.operand(given, x.dtype)
    else:
        bias = constant_bias(call, given, x, weights, count)
    require(bias.shape == (count,), f"its bias must have the shape [{count}], not {format_shape(bias.shape)}")
    return bias


def constant_bias(call: Emitter, real: Operand, x: TensorInfo, weights: TensorInfo, count: int) -> TensorInfo:
    """Integer kernels add the bias to their sums of products, so it has to be in the same units."""
    assert not isinstance(real, TensorInfo)
    if x.quantization is None or weights.quantization is None:
        return call.constant(read_values(real, x.dtype, call.whole))
    values = read_values(real, np.float64, call.whole)
    scales = np.float32(x.quantization.scales[0]) * np.array(weights.quantization.scales, np.float32)
    require(values.shape == (count,), f"its bias must have the shape [{count}]")
    require(len(scales) in (1, count), "its weights must have one scale, or one for each output channel")
    dtype = "int64" if x.dtype == np.int16 else "int32"
    steps = np.round(values / scales)
    require(np.all(np.abs(steps) < np.iinfo(dtype).max), f"at these scales its bias does not fit {dtype}")
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), 0 if len(scales) > 1 else None)
    return call.constant(steps.astype(dtype), quantization)


def channels_of(image: TensorInfo) -> int:
    channels = dims(image, rank=4)[3]
    if not isinstance(channels, int) or not channels:
        raise Mismatch("the channels, which are the last dimension, must be a fixed number")
    return channels


def check_broadcast(operands: Sequence[TensorInfo]) -> None:
    for sizes in zip(*(reversed(dims(info)) for info in operands), strict=False):
        fixed = sorted(_fixed(sizes) - {1})
        require(len(fixed) < 2, f"the sizes {' and '.join(map(str, fixed))} cannot be broadcast together")


def check_joinable(parts: Sequence[TensorInfo], axis: int) -> None:
    shapes = [dims(info, len(dims(parts[0]))) for info in parts]
    for index, sizes in enumerate(zip(*shapes, strict=True)):
        require(index == axis or len(_fixed(sizes)) < 2, f"its parts differ along axis {index}")


def check_reshape(x: TensorInfo, shape: Sequence[int]) -> None:
    require(shape.count(-1) + (0 in shape) < 2, "a shape may have one -1, and then no 0")
    have = math.prod(dim for dim in dims(x) if isinstance(dim, int))
    want = abs(math.prod(shape))
    if x.static_shape is not None or not have:
        fits = have % want == 0 if -1 in shape else have == want
    else:
        fits = -1 in shape or want % have == 0
    require(fits, f"its elements do not fill the shape {list(shape)}")


def _fixed(sizes: Sequence[Dim]) -> set[int]:
    return {size for size in sizes if isinstance(size, int)}
