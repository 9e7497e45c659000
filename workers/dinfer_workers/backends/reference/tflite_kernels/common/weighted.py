"""The arithmetic around a product with weights, for each kind of number: bias, rescaling and activation."""

import math
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from dinfer.ir.graph import Array, Quantization, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.arithmetic.products import exact_float_type
from dinfer_workers.backends.reference.kernel import Refusal, require
from dinfer_workers.backends.reference.tflite_kernels.common import hybrid, operands
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    Bounds,
    Quantized,
    dtype_of,
)

Product: TypeAlias = Callable[[Array], Array]
"""From the input to a new array of sums, with the output channel last."""
Rounding: TypeAlias = Literal["twice", "once", "float"]
"""With a 32-bit multiplier, with a 16-bit one, or in float64 with ties away from zero."""

# Accumulators are rescaled in blocks of about this many, which stay in the processor's cache.
_BLOCK = 1 << 15


class Numbers(Protocol):
    def weights(self, weights: Array) -> Array:
        """In the float type for the product. The output channel comes first."""

    def compute(self, data: Array, dtype: np.dtype[Any], product: Product, bias: Array | None) -> Array:
        """The layer's result. `dtype` is that of the converted weights."""


class Floats:
    def __init__(self, bias: TensorInfo | None, bounds: Bounds) -> None:
        if bias:
            dtype_of(bias, among=FLOAT)
        self._activate = operands.clamp(bounds)

    def weights(self, weights: Array) -> Array:
        return weights

    def compute(self, data: Array, dtype: np.dtype[Any], product: Product, bias: Array | None) -> Array:
        return self._finish(product(data), bias)

    def _finish(self, sums: Array, bias: Array | None) -> Array:
        if bias is not None:
            sums += bias.reshape(sums.shape[-1])
        return self._activate(sums)


class Hybrid(Floats):
    """Each item of the batch is quantized as it arrives, with a scale of its own."""

    def __init__(
        self, weights: Quantization, bias: TensorInfo | None, bounds: Bounds, asymmetric: bool
    ) -> None:
        super().__init__(bias, bounds)
        self._scales = np.array(weights.scales, np.float32)
        self._asymmetric = asymmetric

    def weights(self, weights: Array) -> Array:
        return hybrid.weight_matrix(weights).T

    def compute(self, data: Array, dtype: np.dtype[Any], product: Product, bias: Array | None) -> Array:
        rows = hybrid.quantize_rows(data.reshape(len(data), math.prod(data.shape[1:])), self._asymmetric)
        sums = product(rows.steps.reshape(data.shape).astype(dtype, copy=False)).astype(
            np.float32, copy=False
        )
        sums *= rows.scales.reshape(-1, *[1] * (sums.ndim - 1)) * self._scales
        return self._finish(sums, bias)


class Integers:
    """LiteRT adds a bias to the sums as it is stored, whatever scale the file gives it."""

    def __init__(
        self, source: Quantized, weights: Quantization, result: Quantized, rounding: Rounding
    ) -> None:
        self._source, self._result = source, result
        self._weight_zero = weights.zero_points[0]
        self._scale = rescaler(np.array(weights.scales) * source.scale, result, rounding)

    def weights(self, weights: Array) -> Array:
        centred = weights.astype(np.int32) - self._weight_zero
        return centred.astype(exact_float_type(centred, self._source.reach))

    def compute(self, data: Array, dtype: np.dtype[Any], product: Product, bias: Array | None) -> Array:
        sums = product(self._source.centred(data, dtype))
        channels = sums.shape[-1]
        rows = sums.reshape(math.prod(sums.shape[:-1]), channels)
        result = np.empty(rows.shape, self._result.dtype)
        step = _BLOCK // (channels or 1) + 1
        for start in range(0, len(rows), step):
            block = rows[start : start + step].astype(np.int64)
            if bias is not None:
                block += bias.reshape(channels)
            result[start : start + step] = self._result.store(self._scale(block))
        return result.reshape(sums.shape)


def rescaler(scales: Array, result: Quantized, rounding: Rounding) -> Callable[[Array], Array]:
    """From sums with these scales, to the centred values of `result` before they are clamped."""
    factors = scales / result.scale
    if rounding == "float":
        return lambda sums: round_half_away(sums * factors)
    require(factors.max() < 2**14, "its result's scale is too small for those of its operands")
    multiplier = Multiplier.of(factors)
    if rounding == "once":
        return multiplier.apply_wide
    is_rectified = result.low >= result.zero and multiplier.exponent.max() <= 0
    return multiplier.apply_before_relu if is_rectified else multiplier.apply


def weight_quantization(weights: TensorInfo, channel_axis: int, may_have_zero: bool = False) -> Quantization:
    quantization = weights.quantization
    require("scale_tensors" not in weights.details, "weights with a scale per block are not implemented")
    if quantization is None:
        raise Refusal("its weights are not quantized")
    require(quantization.axis in (None, channel_axis), "its weights' scales are not per output channel")
    if weights.dtype == np.uint8:
        require(quantization.axis is None, "uint8 weights with a scale per channel are not implemented")
    elif any(quantization.zero_points):
        require(may_have_zero and quantization.axis is None, f"its {weights.dtype} weights have a zero point")
    return quantization


def require_weights(data: TensorInfo, weights: TensorInfo, allowed: dict[str, tuple[str, ...]]) -> str:
    """The name of the activations' type. `allowed` gives the types of weights that go with each."""
    dtype, found = dtype_of(data, among=allowed).name, dtype_of(weights).name
    require(found in allowed[dtype], f"{found} weights with {dtype} activations are not implemented")
    return dtype


def require_bias_scale(
    source: Quantized, weights: Quantization, bias: TensorInfo | None, result: Quantized
) -> None:
    """For the layers whose bias LiteRT checks, which it does only where the weights have one scale."""
    if bias and weights.axis is None:
        scale = bias.quantization.scales[0] if bias.quantization else 0
        is_close = abs(source.scale * weights.scales[0] - scale) <= 0.02 * result.scale
        require(is_close, "its bias's scale is not that of its input times that of its weights")


def require_integer_bias(data: TensorInfo, bias: TensorInfo | None) -> None:
    if bias:
        dtype_of(bias, among=operands.INDEX if data.dtype == np.int16 else ("int32",))
        require(not (bias.quantization and any(bias.quantization.zero_points)), "its bias has a zero point")
