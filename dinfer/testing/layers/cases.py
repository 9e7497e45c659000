"""One layer in one dialect and type: its network, requests for it, and the answers."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dinfer.compiler.network import Network
from dinfer.compiler.network.arguments import read_quantization
from dinfer.ir.graph import Array, Dim, Quantization, Shape, TensorInfo
from dinfer.testing.layers.catalogue import BATCH, LAYERS, QUANTIZED, LayerSpec

LAYER_NAME = "layer"
"""That of the layer under test. The network may need others around it."""

# Inputs differ in range, and none is centred, so that a scale or zero point taken from the wrong one shows.
_RANGES = ((-5.0, 8.0), (-4.0, 3.0))
_POSITIVE_RANGE = (0.25, 6.0)
_INT16_OPSET = 21
# Honest kernels differ from exact arithmetic by no more than this.
_SHARE_OF_PEAK, _FLOOR, _STEPS = 1e-4, 1e-6, 1


@dataclass(frozen=True, eq=False)
class Case:
    spec: LayerSpec
    dialect: str
    dtype: str
    has_free_batch: bool = False

    @property
    def id(self) -> str:
        return f"{self.dialect}-{self.spec.name}-{self.dtype}"

    @cached_property
    def network(self) -> Network:
        return self._built[0]

    def request(self, seed: int, batch: int = BATCH) -> dict[str, Array]:
        return {
            info.name: _stored(info, real)
            for info, real in zip(self._built[1], self._draw(seed, batch), strict=True)
        }

    def check(self, request: Mapping[str, Array], answers: Sequence[Any]) -> None:
        """Raises AssertionError unless these are the network's outputs, in order."""
        _, inputs, outputs = self._built
        expected = self._compute([_real(info, request[info.name]) for info in inputs])
        for info, got, real in zip(outputs, answers, expected, strict=True):
            want = _stored(info, real)
            if not isinstance(got, np.ndarray):
                raise AssertionError(f"A result is a {type(got).__name__}, not an array.")
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                raise AssertionError(
                    f"A result is {got.dtype} {got.shape}; expected {want.dtype} {want.shape}."
                )
            if want.dtype == np.bool_:
                got, allowed = got.view(np.uint8), 0.0  # true must be exactly 1
            elif want.dtype.kind == "f":
                allowed = _SHARE_OF_PEAK * float(np.abs(want).max()) + _FLOOR
            else:
                allowed = _STEPS if info.quantization else 0
            np.testing.assert_allclose(
                got.astype(float), want.astype(float), rtol=0, atol=allowed, err_msg="A result is wrong."
            )

    @property
    def _is_quantized(self) -> bool:
        return self.dtype in QUANTIZED[1:]

    @property
    def _is_comparison(self) -> bool:
        return any(word in self.spec.method for word in ("equal", "less", "greater"))

    def _range(self, place: int) -> tuple[float, float]:
        if self.spec.is_positive and place == len(self.spec.inputs) - 1:
            return _POSITIVE_RANGE
        # Where a result takes the quantization of its first operand, that has to cover the others.
        return _RANGES[place if self.spec.rescales else 0]

    def _generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([zlib.crc32(self.spec.name.encode()), seed])

    def _draw(self, seed: int, batch: int) -> list[Array]:
        generator, values = self._generator(seed + 1), []
        for place, shape in enumerate(self.spec.inputs):
            real = generator.uniform(*self._range(place), _with_batch(shape, batch))
            # Whole numbers are often equal.
            values.append(
                real > 1.5 if self.dtype == "bool" else real.round() if self._is_comparison else real
            )
        return values

    @cached_property
    def _weights(self) -> tuple[TensorInfo, Array] | None:
        if self.spec.weights is None:
            return None
        shape, axis = self.spec.weights, self.spec.channel_axis
        real = self._generator(0).uniform(-1, 1, shape)
        dtype, quantization = "float32", None
        if self.dtype == "uint8":
            dtype, quantization = "uint8", _covering(real, "uint8")
        elif self._is_quantized:
            dtype = "int8"
            if self.spec.method == "fully_connected":
                quantization = read_quantization((np.abs(real).max() / 127, 0))
            else:
                others = tuple(other for other in range(len(shape)) if other != axis)
                quantization = read_quantization((np.abs(real).max(others) / 127, 0, axis))
        info = TensorInfo("weights", np.dtype(dtype), shape, quantization)
        return info, _stored(info, real)

    @cached_property
    def _bias(self) -> list[Array]:
        if self.spec.weights is None or not self.spec.has_bias:
            return []
        return [np.linspace(-3, 4, self.spec.weights[self.spec.channel_axis], dtype=np.float32)]

    def _compute(self, inputs: Sequence[Array]) -> list[Array]:
        weights = [_real(*self._weights)] if self._weights else []
        results = self.spec.expected(*inputs, *weights, *self._bias, **self.spec.arguments)
        return [np.asarray(item) for item in (results if isinstance(results, list) else [results])]

    @cached_property
    def _built(self) -> tuple[Network, list[TensorInfo], list[TensorInfo]]:
        opset = _INT16_OPSET if (self.dialect, self.dtype) == ("onnx", "int16") else None
        network, spec = Network(self.dialect, name=self.id, opset=opset), self.spec
        inputs = []
        for place, shape in enumerate(spec.inputs):
            dtype = "float32" if spec.method == "quantize" else self.dtype
            quantization = _covering(self._range(place), dtype) if dtype in QUANTIZED[1:] else None
            declared: list[Dim] = list(shape)
            if self.has_free_batch and shape[0] == BATCH:
                declared[0] = "batch"
            inputs.append(network.input(f"input_{place}", declared, dtype, quantization=quantization))
        outputs = self._add_layer(network, inputs)
        for output in outputs:
            network.output(output)
        return network, inputs, outputs

    def _add_layer(self, network: Network, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        spec, operands = self.spec, list(inputs)
        if self._weights:
            operands.append(network.constant(self._weights[1], quantization=self._weights[0].quantization))
        samples = (item for seed in range(2) for item in self._compute(self._draw(seed, BATCH)))
        typical = np.concatenate([item.ravel() for item in samples])
        quantization = _covering(typical, self.dtype) if self._is_quantized else None
        arguments = {**spec.arguments, "name": LAYER_NAME}
        # ONNX says the same with a DequantizeLinear before a float layer and a QuantizeLinear after it.
        is_wrapped = self._is_quantized and self.dialect == "onnx" and not spec.method.endswith("quantize")
        if is_wrapped:
            operands = [network.dequantize(operand) for operand in operands]
        elif spec.method == "quantize":
            arguments |= {"dtype": self.dtype, "quantization": quantization}
        elif spec.rescales:
            arguments["quantization"] = quantization
        given = [operands] if spec.method == "concat" else [*operands, *self._bias]
        results = getattr(network, spec.method)(*given, **arguments)
        outputs = list(results) if isinstance(results, tuple) else [results]
        if is_wrapped and quantization and not self._is_comparison:
            return [network.quantize(output, self.dtype, quantization) for output in outputs]
        return outputs


def _with_batch(shape: Shape, batch: int) -> Shape:
    return (batch, *shape[1:]) if shape[0] == BATCH else shape


def _covering(values: Any, dtype: str) -> Quantization | None:
    low, high = min(float(np.min(values)), 0), max(float(np.max(values)), 0)
    if dtype == "int16":  # which TFLite takes to be symmetric
        return read_quantization((max(-low, high) / 32767, 0))
    scale = (high - low) / 255
    return read_quantization((scale, np.iinfo(dtype).min + round(-low / scale)))


def _scales_and_zeros(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    shape = () if quantization.axis is None else (-1, *[1] * (rank - quantization.axis - 1))
    return np.reshape(quantization.scales, shape), np.reshape(quantization.zero_points, shape)


def _stored(info: TensorInfo, real: Array) -> Array:
    if info.quantization is None or info.dtype is None:
        return real.astype(info.dtype)
    scales, zeros = _scales_and_zeros(info.quantization, real.ndim)
    limits = np.iinfo(info.dtype)
    return np.asarray(np.clip(np.round(real / scales) + zeros, limits.min, limits.max), info.dtype)


def _real(info: TensorInfo, stored: Array) -> Array:
    if info.quantization is None:
        return stored.astype(np.float64)
    scales, zeros = _scales_and_zeros(info.quantization, stored.ndim)
    return np.asarray((stored - zeros) * scales)


# ONNX's quantized layers are float ones between conversions, so one integer type covers them.
CASES = tuple(
    Case(spec, dialect, dtype)
    for dialect in ("onnx", "tflite")
    for spec in LAYERS
    for dtype in spec.types
    if dialect == "tflite" or dtype not in ("uint8", "int16") or spec.method.endswith("quantize")
)
FREE_CASES = tuple(
    Case(spec, dialect, spec.types[0], has_free_batch=True)
    for dialect in ("onnx", "tflite")
    for spec in LAYERS
)
