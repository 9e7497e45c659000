"""Early versions of operators, which onnx.reference lacks or reads as if they were the later ones."""

from typing import Any

import numpy as np
from onnx import TensorProto

from dinfer.ir.dialects.onnx.tensors import to_dtype
from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated, evaluated_as, opset
from dinfer_workers.backends.reference.onnx_kernels.common.operands import gives


@kernel(*"Add And Div Equal Greater Less Mul Or Sub Xor".split(), inputs=2)
def binary(site: Site) -> Kernel:
    # Below opset 7, the right operand's axes line up with the left's from `axis` on.
    if opset(site) >= 7:
        return evaluated(site)
    modern = evaluated_as(site, site.layer.op_type, 7, {})
    axis = site.options.get("axis") if site.options.get("broadcast") else None
    return modern if axis is None else lambda left, right: modern(left, _from_axis(right, axis, left.ndim))


@kernel("PRelu", inputs=2)
def prelu(site: Site) -> Kernel:
    # Below opset 7, a vector of slopes holds one for each channel.
    modern = evaluated(site)
    if opset(site) >= 7:
        return modern
    return lambda data, slope: modern(data, _from_axis(slope, 1, data.ndim) if slope.ndim == 1 else slope)


def _from_axis(operand: Array, axis: int, rank: int) -> Array:
    return operand.reshape(operand.shape + (1,) * (rank - (axis + rank if axis < 0 else axis) - operand.ndim))


@kernel("Scatter", inputs=3)
def scatter(site: Site) -> Kernel:
    return evaluated_as(site, "ScatterElements", 11)


@kernel("Clip", inputs=(1, 3))
def clip(site: Site) -> Kernel:
    if opset(site) < 11:
        return evaluated(site) if opset(site) >= 6 else evaluated_as(site, "Clip", 6)
    evaluate, has_low, has_high = evaluated(site), site.optional_input(1), site.optional_input(2)

    def run(data: Array, *limits: Array | None) -> Any:
        # A limit that is left out is the type's own, so infinity is clipped too.
        if data.dtype.kind == "f" and not (has_low and has_high):
            largest = np.finfo(data.dtype).max
            data = np.asarray(np.clip(data, None if has_low else -largest, None if has_high else largest))
        return evaluate(data, *limits)

    return run


@kernel("Gemm", inputs=(2, 3))
def gemm(site: Site) -> Kernel:
    if opset(site) >= 7:
        return evaluated(site)
    return evaluated_as(
        site, "Gemm", 7, {key: value for key, value in site.options.items() if key != "broadcast"}
    )


@kernel("Concat")
def concat(site: Site) -> Kernel:
    axis = site.options.get("axis", 1)  # it could be left out below opset 4
    return lambda *parts: np.concatenate(parts, axis)


@kernel("Dropout", inputs=(1, 3), outputs=(1, 2))
def dropout(site: Site) -> Kernel:
    """Training mode only from opset 7."""
    # Below opset 10, the mask has the data's type.
    if opset(site) >= 10:
        return evaluated(site)
    require(opset(site) >= 7 or site.options.get("is_test"), "training mode below opset 7 is not implemented")
    return lambda data: (data, np.broadcast_to(np.ones((), data.dtype), data.shape))


@kernel("RoiAlign", inputs=3)
def roi_align(site: Site) -> Kernel:
    # Below opset 16, regions are not shifted by half a pixel.
    if opset(site) >= 16:
        return evaluated(site)
    return evaluated(
        site.with_options({**site.options, "coordinate_transformation_mode": b"output_half_pixel"})
    )


@kernel("Split", inputs=(1, 2), outputs=None)
def split(site: Site) -> Kernel:
    """At opset 1, the sizes must be an attribute."""
    if opset(site) >= 2:
        return evaluated(site)
    require(not site.optional_input(1), "sizes as an operand at opset 1 are not implemented")
    return evaluated_as(site, "Split", 2)


@kernel("Tile", inputs=(2, 3))
def tile(site: Site) -> Kernel:
    if opset(site) >= 6:
        return evaluated(site)

    def run(data: Array, count: Array, axis: Array) -> Any:
        counts = [1] * data.ndim
        counts[int(axis.item())] = int(count.item())
        return np.tile(data, counts)

    return run


@kernel("Cast", inputs=1)
def cast(site: Site) -> Kernel:
    # Below opset 6, the type goes by its name.
    if opset(site) >= 6:
        return evaluated(site)
    name = site.option("to").decode(errors="replace").upper()
    require(name in TensorProto.DataType.keys()[1:], f"the type {name!r} is unknown")
    element_type = TensorProto.DataType.Value(name)
    gives(site, to_dtype(element_type))
    return evaluated_as(site, "Cast", 6, {"to": element_type})
