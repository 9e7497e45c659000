"""Into and out of quantized types."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common import affine
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated_as
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    common_type,
    gives,
    require_operands,
    widened,
)

_WHOLE_BYTES = ("int8", "uint8", "int16", "uint16")
_NIBBLES = ("int4", "uint4")
# onnx.reference has blocks and the narrow types from here on, and every earlier form is a case of this one.
_GENERAL_OPSET = 25


@kernel("QuantizeLinear", "com.microsoft:QuantizeLinear", inputs=(2, 3))
def quantize_linear(site: Site) -> Kernel:
    # onnx.reference lets a large value wrap around in int32 before it saturates.
    require_operands(site, 0, 1)
    if ":" in site.layer.op_type:
        gives(site, common_type(site, [2], *_WHOLE_BYTES, *_NIBBLES) if site.optional_input(2) else np.uint8)
    general, is_plain = evaluated_as(site, "QuantizeLinear", _GENERAL_OPSET), _is_plain(site)
    axis = site.options.get("axis", 1)

    def run(data: Array, scale: Array, *rest: Array | None) -> Any:
        zero = rest[0] if rest else None
        dtype = np.dtype(np.uint8) if zero is None else zero.dtype
        if not is_plain or dtype.kind not in "iu":
            return general(data, scale, *rest)
        steps = widened(data / _along(scale, axis, data.ndim))
        return affine.to_integers(steps, None if zero is None else _along(zero, axis, data.ndim), dtype)

    return run


@kernel("DequantizeLinear", "com.microsoft:DequantizeLinear", inputs=(2, 3))
def dequantize_linear(site: Site) -> Kernel:
    require_operands(site, 0, 1)
    if ":" in site.layer.op_type:
        common_type(site, (0, 2), *_WHOLE_BYTES, *_NIBBLES, "int32")
        gives(site, common_type(site, [1], "float16", "float32"))
    general, is_plain = evaluated_as(site, "DequantizeLinear", _GENERAL_OPSET), _is_plain(site)
    axis = site.options.get("axis", 1)

    def run(data: Array, scale: Array, *rest: Array | None) -> Any:
        zero = rest[0] if rest else None
        if not is_plain or data.dtype.kind not in "iu":
            return general(data, scale, *rest)
        result = affine.centred(data, None if zero is None else _along(zero, axis, data.ndim))
        result *= _along(scale, axis, data.ndim).astype(np.float32)
        return result.astype(scale.dtype, copy=False)

    return run


@kernel("DynamicQuantizeLinear", inputs=1, outputs=3)
def dynamic_quantize_linear(site: Site) -> Kernel:
    return affine.quantize_dynamically


def _is_plain(site: Site) -> bool:
    return not any(map(site.options.get, ("block_size", "output_dtype", "precision")))


def _along(parameter: Array, axis: int, rank: int) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape(-1, *[1] * (rank - 1 - normalize_axis_index(axis, rank)))
