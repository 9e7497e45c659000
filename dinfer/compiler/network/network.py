"""`dinfer.Network` and its named layers."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from dinfer.compiler.network import operands
from dinfer.compiler.network.arguments import (
    Mismatch,
    Operand,
    QuantizationLike,
    dims,
    integers,
    read_axes,
    read_axis,
    read_dtype,
    require,
)
from dinfer.compiler.network.builder import Builder
from dinfer.compiler.network.window import Padding, Pair, Window, read_window
from dinfer.ir.graph import TensorInfo

Axes = int | Sequence[int] | None


class NameAndHint(TypedDict, total=False):
    name: str | None
    """Of the layer and its result."""
    hint: str | None
    """The backend to try first."""


class Options(NameAndHint, total=False):
    quantization: QuantizationLike | None
    """Of the result, where the operands are quantized. The default is the first operand's."""


class Network(Builder):
    """A model built in code. It loads, serves and saves like any other.

    Each method checks its arguments at once and returns its result, which has a `name`, `dtype`, `shape`
    and `quantization`. A call that fails adds nothing. The named layers mean the same in both dialects:
    images are [batch, height, width, channels], and operands broadcast as in NumPy. Numbers, lists and
    arrays may stand for any operand, and take the type of the tensor beside them.

    A size, stride or dilation is one number or (height, width). `padding` is "valid", "same" (an odd
    amount has its extra one at the end), one number, (height, width) or ((top, bottom), (left, right)).
    A reduction's `axis` is one, several, or None for all.

    Layers also take these options:
        name: The name of the layer and its result.
        hint: The backend to try first. It is passed over if it refuses the layer or is not in `backends`.
        quantization: That of the result, as (scale, zero_point), (scales, zero_points, axis) or another
            tensor's `quantization`. The default is the first operand's, so a result with a wider range
            saturates. `sigmoid`, `tanh` and `softmax` default to the range that they have.

    Only "tflite" computes on quantized tensors. A bias of plain values is real numbers, and is quantized
    to suit. In "onnx", only `quantize` and `dequantize` take a quantized tensor.
    """

    def conv2d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        **options: Unpack[Options],
    ) -> TensorInfo:
        """`weights` is [output channels, height, width, input channels of one group]."""
        with self._adding("conv2d", **options) as call:
            image = operands.single(call, x)
            filters, (count, *size, depth) = operands.read_weights(call, weights, image, rank=4)
            channels = operands.channels_of(image)
            require(
                channels % depth == 0 and count % (channels // depth) == 0,
                f"its weights take {depth} channels to {count}, which does not suit an input of {channels}",
            )
            offsets = operands.read_bias(call, bias, image, filters, count)
            window = read_window(image, size, stride, padding, dilation)
            return call.commit([call.convolve(image, filters, offsets, window, depthwise=False)])[0]

    def depthwise_conv2d(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        **options: Unpack[Options],
    ) -> TensorInfo:
        """`weights` is [1, height, width, output channels]. The results of one input channel are adjacent."""
        with self._adding("depthwise_conv2d", **options) as call:
            image = operands.single(call, x)
            filters, (one, *size, count) = operands.read_weights(call, weights, image, rank=4)
            channels = operands.channels_of(image)
            require(
                one == 1 and count % channels == 0,
                f"its weights must be [1, height, width, a multiple of {channels}]",
            )
            offsets = operands.read_bias(call, bias, image, filters, count)
            window = read_window(image, size, stride, padding, dilation)
            return call.commit([call.convolve(image, filters, offsets, window, depthwise=True)])[0]

    def fully_connected(
        self, x: Operand, weights: Operand, bias: Operand | None = None, **options: Unpack[Options]
    ) -> TensorInfo:
        """`x @ weights.T + bias`."""
        with self._adding("fully_connected", **options) as call:
            data = operands.single(call, x)
            matrix, (count, depth) = operands.read_weights(call, weights, data, rank=2)
            last = dims(data)[read_axis(-1, data)]
            require(
                last == depth or not isinstance(last, int), f"its weights take {depth} values, not {last}"
            )
            offsets = operands.read_bias(call, bias, data, matrix, count)
            return call.commit([call.fully_connect(data, matrix, offsets)])[0]

    def max_pool2d(
        self,
        x: Operand,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        **options: Unpack[Options],
    ) -> TensorInfo:
        """The default stride is the size. Padding is never the maximum."""
        with self._adding("max_pool2d", **options) as call:
            image = operands.single(call, x)
            return call.commit([call.max_pool(image, _pooling_window(image, size, stride, padding))])[0]

    def average_pool2d(
        self,
        x: Operand,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        count_padding: bool = False,
        **options: Unpack[Options],
    ) -> TensorInfo:
        """The default stride is the size. With `count_padding`, padding counts as zeros in the average."""
        with self._adding("average_pool2d", **options) as call:
            image = operands.single(call, x)
            window = _pooling_window(image, size, stride, padding)
            return call.commit([call.average_pool(image, window, bool(count_padding))])[0]

    def relu(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("relu", [x], options)

    def relu6(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("relu6", [x], options)

    def leaky_relu(self, x: Operand, alpha: float = 0.01, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("leaky_relu", [x], options, alpha=alpha)

    def sigmoid(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("sigmoid", [x], options)

    def tanh(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("tanh", [x], options)

    def hard_swish(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("hard_swish", [x], options)

    def gelu(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        """The exact form, not the approximation by tanh."""
        return self._elementwise("gelu", [x], options)

    def abs(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("abs", [x], options)

    def negative(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("negative", [x], options)

    def exp(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("exp", [x], options)

    def log(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("log", [x], options)

    def sqrt(self, x: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("sqrt", [x], options)

    def add(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("add", [x, y], options)

    def subtract(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("subtract", [x, y], options)

    def multiply(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("multiply", [x, y], options)

    def divide(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        """Integers are rounded toward zero."""
        return self._elementwise("divide", [x, y], options)

    def maximum(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("maximum", [x, y], options)

    def minimum(self, x: Operand, y: Operand, **options: Unpack[Options]) -> TensorInfo:
        return self._elementwise("minimum", [x, y], options)

    def equal(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("equal", [x, y], options)

    def not_equal(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("not_equal", [x, y], options)

    def less(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("less", [x, y], options)

    def less_equal(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("less_equal", [x, y], options)

    def greater(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("greater", [x, y], options)

    def greater_equal(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("greater_equal", [x, y], options)

    def logical_and(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("logical_and", [x, y], options)

    def logical_or(self, x: Operand, y: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("logical_or", [x, y], options)

    def logical_not(self, x: Operand, **options: Unpack[NameAndHint]) -> TensorInfo:
        return self._elementwise("logical_not", [x], options)

    def reduce_sum(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, **options: Unpack[Options]
    ) -> TensorInfo:
        return self._reduce("reduce_sum", x, axis, keepdims, options)

    def reduce_mean(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, **options: Unpack[Options]
    ) -> TensorInfo:
        return self._reduce("reduce_mean", x, axis, keepdims, options)

    def reduce_max(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, **options: Unpack[Options]
    ) -> TensorInfo:
        return self._reduce("reduce_max", x, axis, keepdims, options)

    def reduce_min(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, **options: Unpack[Options]
    ) -> TensorInfo:
        return self._reduce("reduce_min", x, axis, keepdims, options)

    def softmax(self, x: Operand, axis: int = -1, **options: Unpack[Options]) -> TensorInfo:
        with self._adding("softmax", **options) as call:
            data = operands.single(call, x)
            return call.commit([call.softmax(data, read_axis(axis, data))])[0]

    def quantize(
        self, x: Operand, dtype: DTypeLike, quantization: QuantizationLike, **options: Unpack[NameAndHint]
    ) -> TensorInfo:
        """From floats, or from another quantization.

        ONNX rounds halves to even, and needs opset 21 for 16 bits. TFLite rounds them away from zero.
        """
        with self._adding("quantize", quantization=quantization, **options) as call:
            data = call.operand(x, np.float32)
            if call.quantization is None:
                raise Mismatch("it needs a quantization")
            require(
                data.quantization or data.dtype == np.float32, "its operand must be float32, or quantized"
            )
            return call.commit([call.quantize(data, read_dtype(dtype), call.quantization)])[0]

    def dequantize(self, x: TensorInfo, **options: Unpack[NameAndHint]) -> TensorInfo:
        """To float32."""
        with self._adding("dequantize", **options) as call:
            data = call.operand(x)
            require(data.quantization, "its operand is not quantized")
            return call.commit([call.dequantize(data)])[0]

    def split(
        self, x: Operand, parts: int | Sequence[int], axis: int = 0, **options: Unpack[Options]
    ) -> tuple[TensorInfo, ...]:
        """`parts` is a number of equal parts, or the size of each."""
        with self._adding("split", **options) as call:
            data = operands.single(call, x)
            along, sizes = read_axis(axis, data), integers(parts, "parts", least=1)
            require(sizes, "it needs at least one part")
            if isinstance(length := dims(data)[along], int):
                fits = length == sum(sizes) if np.iterable(parts) else length % sizes[0] == 0
                require(fits, f"a length of {length} cannot be cut into {parts} parts")
            return call.commit(call.split(data, sizes if np.iterable(parts) else sizes[0], along))

    def concat(self, parts: Sequence[Operand], axis: int = 0, **options: Unpack[Options]) -> TensorInfo:
        with self._adding("concat", **options) as call:
            require(isinstance(parts, list | tuple) and parts, "it takes a list of one or more parts")
            tensors = operands.alike(call, *parts)
            along = read_axis(axis, tensors[0])
            operands.check_joinable(tensors, along)
            return call.commit([call.concat(tensors, along)])[0]

    def reshape(self, x: Operand, shape: Sequence[int], **options: Unpack[Options]) -> TensorInfo:
        """One size may be -1, for whatever is left."""
        with self._adding("reshape", **options) as call:
            data, sizes = operands.single(call, x), integers(shape, "the shape", least=-1)
            operands.check_reshape(data, sizes)
            return call.commit([call.reshape(data, sizes)])[0]

    def transpose(self, x: Operand, axes: Sequence[int], **options: Unpack[Options]) -> TensorInfo:
        """Axis i of the result is axis `axes[i]` of `x`."""
        with self._adding("transpose", **options) as call:
            data = operands.single(call, x)
            order = read_axes(axes, data)
            require(order and len(order) == len(dims(data)), f"{list(order)} is not an order of all its axes")
            return call.commit([call.transpose(data, order)])[0]

    def _elementwise(
        self, kind: str, given: Sequence[Operand], options: NameAndHint, **numbers: Any
    ) -> TensorInfo:
        with self._adding(kind, **options) as call:
            tensors = operands.alike(call, *given)
            operands.check_broadcast(tensors)
            for key, value in numbers.items():
                require(isinstance(value, Real), f"{key} is a number, not {value!r}")
            attributes = {key: float(value) for key, value in numbers.items()}
            return call.commit([call.elementwise(kind, tensors, **attributes)])[0]

    def _reduce(self, kind: str, x: Operand, axis: Axes, keepdims: bool, options: Options) -> TensorInfo:
        with self._adding(kind, **options) as call:
            data = operands.single(call, x)
            axes = read_axes(range(len(dims(data))) if axis is None else axis, data)
            require(axes, "there is no axis to reduce")
            return call.commit([call.reduce(kind, data, axes, bool(keepdims))])[0]


def _pooling_window(image: TensorInfo, size: Pair, stride: Pair | None, padding: Padding) -> Window:
    window = read_window(image, size, size if stride is None else stride, padding)
    for taps, added in zip(window.size, window.pads or (), strict=False):
        require(max(added) < taps, "its padding must be smaller than its window")
    return window
