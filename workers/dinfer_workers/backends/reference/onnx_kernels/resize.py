"""Resize and Upsample, in all their versions, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.resize import interpolate_linearly
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common import affine
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import opset
from dinfer_workers.backends.reference.onnx_kernels.common.operands import chosen


@dataclass(frozen=True, slots=True)
class _Axis:
    """Coordinates are worked out in float32, as engines do, since that decides where a tie falls."""

    index: int
    old: int
    new: int
    scale: np.float32
    start: np.float32
    end: np.float32


def _half_pixel(places: Array, axis: _Axis) -> Any:
    return (places + 0.5) / axis.scale - 0.5


def _centred_half_pixel(places: Array, axis: _Axis) -> Any:
    offset = axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
    return offset + (places + 0.5) / axis.scale - 0.5


def _cropped(places: Array, axis: _Axis) -> Any:
    last = axis.old - 1
    if axis.new == 1:
        return places + 0.5 * (axis.start + axis.end) * last
    return axis.start * last + places * (axis.end - axis.start) * last / (axis.new - 1)


_Locate: TypeAlias = Callable[[Array, _Axis], Any]
_Sample: TypeAlias = Callable[[Array, _Axis, Array], Array]

_COORDINATES: dict[str, _Locate] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _centred_half_pixel,
    "pytorch_half_pixel": lambda places, axis: _half_pixel(places, axis) if axis.new > 1 else places,
    "align_corners": lambda places, axis: places * (axis.old - 1) / max(axis.new - 1, 1),
    "asymmetric": lambda places, axis: places / axis.scale,
    "tf_half_pixel_for_nn": lambda places, axis: (places + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - np.float64(0.5)),
    "round_prefer_ceil": lambda places: np.floor(places + np.float64(0.5)),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COMMON_SCALES: dict[str, Callable[[Array], Any] | None] = {
    "stretch": None,
    "not_larger": np.min,
    "not_smaller": np.max,
}


@kernel("Resize", inputs=(1, 4))
def resize(site: Site) -> Kernel:
    if opset(site) < 11:
        return upsample(site)
    require(site.optional_input(2) or site.optional_input(3), "it has neither scales nor sizes")
    locate = chosen(site, "coordinate_transformation_mode", "half_pixel", _COORDINATES)
    rounding = chosen(site, "nearest_mode", "round_prefer_floor", _ROUNDINGS)
    common_scale = chosen(site, "keep_aspect_ratio_policy", "stretch", _COMMON_SCALES)
    samplers: dict[str, _Sample | None] = {
        "nearest": None,
        "linear": _filtered(site, 1, lambda distance: 1 - distance)
        if site.options.get("antialias")
        else _linear,
        "cubic": _filtered(site, 2, _cubic(site.options.get("cubic_coeff_a", -0.75))),
    }
    interpolate = chosen(site, "mode", "nearest", samplers)
    require(not interpolate or _holds_numbers(site), "only numbers can be interpolated")
    stated_axes, outside = site.options.get("axes"), site.options.get("extrapolation_value", 0.0)

    def run(
        data: Array, region: Array | None = None, scales: Array | None = None, sizes: Array | None = None
    ) -> Array:
        indices = normalize_axis_tuple(stated_axes, data.ndim) if stated_axes else range(data.ndim)
        old = np.array([data.shape[index] for index in indices], np.float32)
        if sizes is not None and sizes.size:
            scales = sizes.astype(np.float32) / old
            if common_scale:
                scales = np.full_like(scales, common_scale(scales))
                sizes = np.floor(scales * old + 0.5)
        elif scales is None:
            raise ValueError("it needs scales or sizes")
        else:
            sizes = None
        axes = _axes(data, indices, scales, sizes, region if locate is _cropped else None)
        return _resample(data, axes, locate, interpolate, lambda places, _axis: rounding(places), outside)

    return run


@kernel("Upsample", inputs=(1, 2))
def upsample(site: Site) -> Kernel:
    # And Resize at opset 10, which may shrink too.
    samplers: dict[str, _Sample | None] = {"nearest": None, "linear": _linear, "bilinear": _linear}
    interpolate = chosen(site, "mode", "nearest", samplers)
    require(not interpolate or _holds_numbers(site), "only numbers can be interpolated")
    stated = site.options.get("scales", ())
    if opset(site) < 7:
        stated = (1, 1, site.option("height_scale"), site.option("width_scale"))

    def nearest(places: Array, axis: _Axis) -> Any:
        return np.ceil(places) if axis.scale < 1 else np.floor(places)

    def run(data: Array, scales: Array | None = None) -> Array:
        axes = _axes(data, range(data.ndim), np.asarray(stated if scales is None else scales, np.float32))
        return _resample(data, axes, _COORDINATES["asymmetric"], interpolate, nearest)

    return run


def _holds_numbers(site: Site) -> bool:
    dtype = site.input(0).dtype
    return dtype is None or dtype.kind not in "bO"


def _axes(
    data: Array,
    indices: Sequence[int],
    scales: Array,
    sizes: Array | None = None,
    region: Array | None = None,
) -> list[_Axis]:
    """Those that change."""
    if scales.shape != (len(indices),):
        raise ValueError(f"it needs {len(indices)} scales or sizes")
    old = [data.shape[index] for index in indices]
    if sizes is None and not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError("scales must be positive")
    new = (scales * np.array(old, np.float32) if sizes is None else sizes).astype(int).tolist()
    if min(new, default=0) < 0:
        raise ValueError("sizes cannot be negative")
    whole = np.repeat([0, 1], len(indices))
    starts, ends = (whole if region is None or not region.size else region).astype(np.float32).reshape(2, -1)
    axes = (_Axis(*fields) for fields in zip(indices, old, new, scales, starts, ends, strict=True))
    return [axis for axis in axes if axis.scale != 1 or axis.start != 0 or axis.end != 1]


def _resample(
    data: Array,
    axes: Sequence[_Axis],
    locate: _Locate,
    interpolate: _Sample | None,
    nearest: _Locate,
    outside: float = 0,
) -> Array:
    result = data.astype(np.promote_types(data.dtype, np.float32), copy=False) if interpolate else data
    beyond = []
    for axis in axes:
        places = locate(np.arange(axis.new, dtype=np.float32), axis)
        if interpolate:
            result = interpolate(result, axis, places)
        else:
            result = result.take(nearest(places, axis).astype(np.intp), axis.index, mode="clip")
        if locate is _cropped:
            beyond.append((*[slice(None)] * axis.index, (places < 0) | (places > axis.old - 1)))
    for selection in beyond:
        result[selection] = outside
    if interpolate and data.dtype.kind in "iu":
        return affine.to_integers(result, None, data.dtype)
    return result.astype(data.dtype, copy=False)


def _linear(data: Array, axis: _Axis, places: Array) -> Array:
    return interpolate_linearly(data, axis.index, places)


def _cubic(slope: float) -> Callable[[Array], Any]:
    """Keys' filter, by distance."""
    return lambda x: np.where(
        x <= 1, ((slope + 2) * x - slope - 3) * x * x + 1, slope * (((x - 5) * x + 8) * x - 4)
    )


def _filtered(site: Site, radius: int, weigh: Callable[[Array], Any]) -> _Sample:
    """Against aliasing, the filter is stretched by as much as the axis shrinks."""
    antialias, exclude_outside = site.options.get("antialias"), site.options.get("exclude_outside")

    def sample(data: Array, axis: _Axis, places: Array) -> Array:
        shrink = min(float(axis.scale), 1) if antialias and axis.new else 1
        reach = math.ceil(radius / shrink)
        sources = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
        distances = np.abs(sources - places) * shrink
        weights = np.where(distances < radius, weigh(distances), 0)
        if exclude_outside:
            weights *= (sources >= 0) & (sources < axis.old)
        weights /= np.where((totals := weights.sum(0)) == 0, 1, totals)
        shaped = weights.astype(data.dtype).reshape(*weights.shape, *[1] * (data.ndim - axis.index - 1))
        terms = (
            data.take(source, axis.index, mode="clip") * weight
            for source, weight in zip(sources, shaped, strict=True)
        )
        return np.asarray(sum(terms))

    return sample
