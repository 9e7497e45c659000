"""Checks and readings of operands and options that many builders share."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.arithmetic.windows import Sliding
from dinfer_workers.backends.reference.kernel import Refusal, Site, require

Bounds: TypeAlias = tuple[float, float]

FLOAT = ("float32",)
FLOATS = ("float32", "float16")
QUANTIZED = ("int8", "uint8")
QUANTIZED_16 = (*QUANTIZED, "int16")
INDEX = ("int32", "int64")
UNBOUNDED = (-math.inf, math.inf)
ACTIVATION_BOUNDS: dict[str, Bounds] = {
    "NONE": UNBOUNDED,
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
    "RELU_0_TO_1": (0, 1),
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


def is_float(*infos: TensorInfo, among: Collection[str] | None = None) -> bool:
    return dtype_of(*infos, among=among).kind == "f"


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


def sliding(site: Site, rank: int = 2) -> Sliding:
    options, axes = site.options, "dhw"[-rank:]
    require(options.get("padding") in (_SAME, _VALID), "its padding is neither SAME nor VALID")
    return Sliding(
        strides=tuple(site.option(f"stride_{axis}") for axis in axes),
        dilations=tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes),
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

    @property
    def reach(self) -> int:
        """The furthest that a value can lie from the zero point."""
        return max(self.high - self.zero, self.zero - self.low)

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


def all_quantized(*infos: TensorInfo) -> list[Quantized]:
    """For arithmetic, where LiteRT takes int16 to be symmetric."""
    tensors = [Quantized.of(info) for info in infos]
    for info, tensor in zip(infos, tensors, strict=True):
        require(tensor.dtype != np.int16 or tensor.zero == 0, f"{info.name!r} is int16 with a zero point")
    return tensors


def ratio(dividend: float, divisor: float) -> Multiplier:
    """Of scales. LiteRT works these out in float64."""
    require(abs(dividend) < divisor * 2**30, "its result's scale is too small for those of its operands")
    return Multiplier.of(dividend / divisor)


def power_of_two(scale: float) -> int | None:
    """The exponent, if the scale is close enough for LiteRT to count it as one."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None
