"""Checks and readings of operands and options that many builders share."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dinfer.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.arithmetic.windows import Sliding
from dinfer_workers.backends.reference.kernel import Refusal, Site, require

Bounds: TypeAlias = tuple[float, float]

FLOAT = ("float32",)
QUANTIZED = ("int8", "uint8")
INDEX = ("int32", "int64")
UNBOUNDED = (-math.inf, math.inf)
ACTIVATION_BOUNDS: dict[str, Bounds] = {
    "NONE": UNBOUNDED,
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}
_FUSED_ACTIVATIONS = dict(enumerate(["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"]))
_SAME, _VALID = 0, 1


def dtype_of(*infos: TensorInfo, among: Collection[str] | None = None) -> np.dtype[Any]:
    """The type that these tensors must share."""
    first = infos[0]
    if first.dtype is None:
        raise Refusal(f"{first.name!r} is not a tensor")
    if among is not None and first.dtype.name not in among:
        raise Refusal(f"{first.name!r} is {first.dtype}, and the kernel takes {' or '.join(among)}")
    for info in infos[1:]:
        if info.dtype is None or info.dtype != first.dtype:
            raise Refusal(f"{info.name!r} is {info.dtype} and {first.name!r} is {first.dtype}, not the same")
    return first.dtype


def require_rank(rank: int, *infos: TensorInfo) -> None:
    for info in infos:
        # A file stores no dimensions both for a scalar and for a tensor whose shape it does not know.
        if info.shape and len(info.shape) != rank:
            raise Refusal(f"{info.name!r} has rank {len(info.shape)}, not {rank}")


def require_same_quantization(*infos: TensorInfo) -> None:
    if dtype_of(*infos).kind in "iu" and len({info.quantization for info in infos}) > 1:
        raise Refusal("its operands and result are not quantized alike")


def fused_bounds(site: Site) -> Bounds:
    code = site.options.get("fused_activation_function", 0)
    name = _FUSED_ACTIVATIONS.get(code, code)
    require(name in ACTIVATION_BOUNDS, f"the fused activation {name} is not implemented")
    return ACTIVATION_BOUNDS[name]


def clamp(bounds: Bounds) -> Callable[[Array], Array]:
    """An activation for numbers that are not quantized."""
    low, high = bounds
    if bounds == UNBOUNDED:
        return lambda values: values
    if high == math.inf:
        return lambda values: np.maximum(values, low)
    return lambda values: values.clip(low, high)


def sliding(site: Site) -> Sliding:
    options = site.options
    require(options.get("padding") in (_SAME, _VALID), "its padding is neither SAME nor VALID")
    return Sliding(
        strides=(site.option("stride_h"), site.option("stride_w")),
        dilations=(options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)),
        padding="same" if options["padding"] == _SAME else "valid",
    )


@dataclass(frozen=True, slots=True)
class Quantized:
    """An integer tensor with one scale and zero point, and the range of values that it may take."""

    dtype: np.dtype[Any]
    scale: float
    zero: int
    low: int
    high: int

    @classmethod
    def of(cls, info: TensorInfo, bounds: Bounds = UNBOUNDED) -> "Quantized":
        """`bounds` are an activation's, in real numbers."""
        if info.quantization is None or len(info.quantization.scales) != 1:
            raise Refusal(f"{info.name!r} must be quantized, with one scale for the whole tensor")
        dtype, scale, zero = dtype_of(info), info.quantization.scales[0], info.quantization.zero_points[0]
        limits = np.iinfo(dtype)
        low, high = limits.min, limits.max
        if bounds != UNBOUNDED:
            with np.errstate(all="ignore"):
                steps = (np.array(bounds, np.float32) / np.float32(scale)).clip(low - zero, high - zero)
            low, high = (int(step) + zero for step in round_half_away(steps))
        return cls(dtype, scale, zero, low, high)

    def centred(self, values: Array, dtype: Any = np.int64) -> Array:
        """The stored values less the zero point."""
        centred = values.astype(dtype)
        centred -= self.zero
        return centred

    def store(self, centred: Array) -> Array:
        """The inverse of `centred`, saturating."""
        clipped = np.asarray(centred).clip(self.low - self.zero, self.high - self.zero)
        clipped += self.zero
        return np.asarray(clipped, self.dtype)

    def rescale(self, centred: Array, multiplier: Multiplier) -> Array:
        return self.store(multiplier.apply(centred))
