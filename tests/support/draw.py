"""Random operands for the TFLite operators that compute."""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Weight
from tests.support.engines import own_engine
from tests.support.single_op import SingleOp, Tensor, quantization, random, result

SAME, VALID = 0, 1
ACTIVATIONS = [0, 1, 2, 3]
QUANTIZED = ["int8", "uint8"]
QUANTIZED_16 = [*QUANTIZED, "int16"]
NUMBERS = ["float32", *QUANTIZED_16]
TYPE_CODES = {"int32": 2, "int64": 4}
_PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}


class Draw:
    """Tensors of one type. Power-of-two scales make ties, which tell roundings apart.

    A scale is given as for 8 bits, so that 16-bit tensors cover the same real range.
    """

    def __init__(self, rng, dtype, powers_of_two):
        self.rng, self.dtype, self.powers_of_two = rng, dtype, powers_of_two
        self.step = 1 / 256 if dtype == "int16" else 1

    def scale(self, about, count=None):
        exponent = np.log2(about) + self.rng.uniform(-1, 1, count)
        return 2 ** (np.round(exponent) if self.powers_of_two else exponent)

    def zero(self):
        return 0 if self.dtype == "int16" else self.size(-60, 60) + (128 if self.dtype == "uint8" else 0)

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def data(self, shape, about=0.03):
        scale = self.scale(about * self.step) if self.dtype in QUANTIZED_16 else None
        return random(self.rng, shape, self.dtype, scale, self.zero())

    def every_value(self, about=0.03):
        data = self.data((10, 100), about)
        if self.dtype not in QUANTIZED_16:
            return data
        limits = np.iinfo(self.dtype)
        return replace(data, value=np.arange(limits.min, limits.max + 1).astype(self.dtype).reshape(4, -1))

    def result(self, about=0.05):
        scale = self.scale(about * self.step) if self.dtype in QUANTIZED_16 else None
        return result(self.dtype, scale, self.zero())

    def image(self, channels):
        return self.data((self.size(1, 2), self.size(7, 12), self.size(7, 12), channels))

    def sliding(self, axes="hw", dilated=False):
        options = {"padding": self.size(SAME, VALID), "fused_activation_function": self.size(0, 3)}
        options |= {f"stride_{axis}": self.size(1, 3) for axis in axes}
        return options | {f"dilation_{axis}_factor": self.size(1, 2) for axis in axes if dilated}

    def weights(self, shape, dtype, axis=None):
        """With an `axis`, a scale for each index along it."""
        if (self.dtype, dtype) == ("float32", "uint8"):  # how old converters labelled int8
            signed = self.weights(shape, "int8")
            return replace(signed, value=signed.value.view(np.uint8))
        if dtype == "float32":
            return random(self.rng, shape)
        axis = axis if axis is not None and shape[axis] > 1 and dtype != "uint8" else None
        bits = _PACKED_BITS.get(dtype) or 8 * np.dtype(dtype).itemsize
        low = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
        scale = self.scale(2.56 / 2**bits, None if axis is None else shape[axis])
        zero = self.zero() if dtype == self.dtype == "uint8" else 0
        # Converters never store -128, and LiteRT's hybrid kernels get it wrong.
        values = self.rng.integers(low + (dtype == "int8"), low + 2**bits, shape).astype(dtype)
        return Tensor(values, quantization(scale, zero, axis))

    def weighted(self, data, shape, axis, weights, bias, per_channel):
        """Operands and a result for a layer with weights and a bias of the given types."""
        channels, is_constant = shape[axis], weights in _PACKED_BITS or self.size(0, 2) > 0
        weights = self.weights(shape, weights, axis if per_channel else None).as_constant(is_constant)
        if self.dtype == "float32":
            return [data, weights, random(self.rng, channels).as_constant()], result()
        products = data.quantization.scales[0] * np.array(weights.quantization.scales)
        bias = random(self.rng, channels, bias, products, 0, 0 if len(products) > 1 else None)
        spread = 3e-4 * np.sqrt(np.prod(shape) / channels) * self.rng.choice([8, 100])
        return [data, weights, bias.as_constant()], self.result(spread)


def both_results(backend, op, folder, reference_kernels):
    """The backend's and LiteRT's, for the few operators that `SingleOp.check` cannot judge."""
    path = folder / "model.tflite"
    get_dialect("tflite").write(op.graph, path)
    actual = list(backend.compile(op.graph).run(op.feeds).values())
    return actual, own_engine(path, op.feeds, reference_kernels)


class PackedOp(SingleOp):
    """Its constants of less than a byte each are packed, as a file holds them."""

    def __init__(self, op, operands, *arguments, **options):
        super().__init__(op, operands, *arguments, **options)
        packed = {
            f"in{place}": Weight.of(_packed(tensor.value, _PACKED_BITS[tensor.value.dtype.name]))
            for place, tensor in enumerate(operands)
            if tensor and tensor.value.dtype.name in _PACKED_BITS
        }
        self.graph = replace(self.graph, constants={**self.graph.constants, **packed})


def _packed(values, bits):
    fields = np.unpackbits(values.astype(np.int8).view(np.uint8).reshape(-1, 1), 1, bits, "little")
    return np.packbits(fields, bitorder="little")
