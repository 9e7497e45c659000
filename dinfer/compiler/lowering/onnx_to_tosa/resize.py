"""Resize and Upsample: TOSA's RESIZE where that gives the same, and else gathers along each axis."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import Value
from dinfer.compiler.lowering.tosa.movement import take
from dinfer.compiler.lowering.tosa.operators import check_tensor
from dinfer.compiler.lowering.tosa.resize import resize
from dinfer.ir.graph import Array

_MODES_AS_ATTRIBUTES = 11


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: Fraction
    transformation: str

    def source_of(self, place: Any) -> Any:
        """Exact for a Fraction. An array is worked in float32, as engines do, since that decides the ties."""
        scale = self.scale if isinstance(place, Fraction) else np.float32(self.scale)
        match self.transformation:
            case "asymmetric":
                return place / scale
            case "align_corners":
                return place * (self.old - 1) / max(self.new - 1, 1)
            case "pytorch_half_pixel" if self.new == 1:
                return place
            case "half_pixel" | "pytorch_half_pixel":
                return ((2 * place + 1) / scale - 1) / 2
        raise Refusal(f"its coordinate transformation {self.transformation!r} is not lowered")

    @property
    def sources(self) -> Array:
        places = np.arange(self.new, dtype=np.float32)
        return places if self.is_unchanged else np.clip(self.source_of(places), 0, self.old - 1)

    @property
    def is_unchanged(self) -> bool:
        return self.scale == 1


_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(float) - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places.astype(float) + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Resize", "Upsample")
def resample(node: Node) -> Value:
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # those of refused modes
    x, mode, rounding = node.x, node.get("mode", "nearest"), node.get("nearest_mode", "round_prefer_floor")
    if node.get("antialias") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Refusal("antialiasing and keeping the aspect ratio are not lowered")
    axes = _axes(node)
    check_tensor(x.dtype, tuple(axis.new for axis in axes))
    if all(axis.new == axis.old for axis in axes) and not all(axis.is_unchanged for axis in axes):
        raise Refusal("its scales are too near 1 to change its shape, where engines disagree")
    if mode == "nearest":
        is_old = node.opset < _MODES_AS_ATTRIBUTES
        names = [("ceil" if axis.scale < 1 else "floor") if is_old else rounding for axis in axes]
        return _nearest(
            x, [_ROUNDINGS[name](axis.sources).astype(int) for name, axis in zip(names, axes, strict=True)]
        )
    if mode != "linear" or not x.is_float:
        raise Refusal(
            f"its mode is {mode!r} on {x.dtype}; only `nearest`, and `linear` on floats, are lowered"
        )
    return _linear(x, axes)


def _axes(node: Node) -> list[_Axis]:
    x, is_old = node.x, node.opset < _MODES_AS_ATTRIBUTES
    transformation = "asymmetric" if is_old else node.get("coordinate_transformation_mode", "half_pixel")
    chosen = list(map(x.axis, node.get("axes", range(x.rank))))
    axes = [_Axis(size, size, Fraction(1), transformation) for size in x.shape]
    if sizes := node.numbers("sizes", 3):
        for index, size in zip(chosen, sizes, strict=True):
            axes[index] = _Axis(x.shape[index], size, Fraction(size, x.shape[index]), transformation)
        return axes
    for index, scale in zip(chosen, node.numbers("scales", 1 if is_old else 2), strict=True):
        size = int(np.float32(scale) * np.float32(x.shape[index]))
        axes[index] = _Axis(x.shape[index], size, Fraction(scale), transformation)
    return axes


def _nearest(x: Value, sources: list[Array]) -> Value:
    factors = [len(indices) // size for indices, size in zip(sources, x.shape, strict=True)]
    repeats = (np.arange(size).repeat(factor) for size, factor in zip(x.shape, factors, strict=True))
    if x.rank == 4 and factors[:2] == [1, 1] and all(map(np.array_equal, sources, repeats)):
        places = [(Fraction(1, factor), Fraction(1 - factor, 2 * factor)) for factor in factors[2:]]
        with contextlib.suppress(Refusal):
            sizes = len(sources[2]), len(sources[3])
            return resize(x.transpose(0, 2, 3, 1), sizes, "NEAREST", places).transpose(0, 3, 1, 2)
    for axis, indices in enumerate(sources):
        x = take(x, indices, axis)
    return x


def _linear(x: Value, axes: list[_Axis]) -> Value:
    if x.rank == 4 and axes[0].is_unchanged and axes[1].is_unchanged:
        ends = [(axis.source_of(Fraction(0)), axis.source_of(Fraction(1))) for axis in axes[2:]]
        with contextlib.suppress(Refusal):
            sizes, places = (axes[2].new, axes[3].new), [(second - first, first) for first, second in ends]
            return resize(x.transpose(0, 2, 3, 1), sizes, "BILINEAR", places).transpose(0, 3, 1, 2)
    for index, axis in enumerate(axes):
        if not axis.is_unchanged:
            below = np.floor(axis.sources).astype(int)
            share = (axis.sources - below).reshape(-1, *[1] * (x.rank - 1 - index))
            x = (
                take(x, below, index) * (1 - share)
                + take(x, np.minimum(below + 1, axis.old - 1), index) * share
            )
    return x
