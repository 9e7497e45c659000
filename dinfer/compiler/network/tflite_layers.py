"""The named layers in TFLite's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dinfer.compiler.network import tflite_operators, tflite_shapes
from dinfer.compiler.network.arguments import Mismatch, check_quantization, dims
from dinfer.compiler.network.emitter import Emitter, Stated
from dinfer.compiler.network.operands import channels_of, constant_bias
from dinfer.compiler.network.window import NO_PADS, Pads, Window
from dinfer.errors import UsageError
from dinfer.ir.dialects.tflite.validate import validate
from dinfer.ir.graph import STRING, Array, Graph, Layer, Quantization, TensorInfo, Weight

# The others are spelled as the method is, in capitals.
_OPERATORS = {
    "sigmoid": "LOGISTIC",
    "negative": "NEG",
    "subtract": "SUB",
    "multiply": "MUL",
    "divide": "DIV",
    "reduce_sum": "SUM",
    "reduce_mean": "MEAN",
}
# These choose among stored values or average them, and take no notice of a scale.
_NOT_RESCALING = set(
    "AVERAGE_POOL_2D CONCATENATION MAXIMUM MAX_POOL_2D MINIMUM "
    "REDUCE_MAX REDUCE_MIN RESHAPE TRANSPOSE".split()
)
_WITH_FIXED_RANGE = {"LOGISTIC", "SOFTMAX", "TANH"}


def _operator(kind: str) -> str:
    return _OPERATORS.get(kind) or kind.upper()


class TfliteEmitter(Emitter):
    whole = np.int32

    @staticmethod
    def graph_details(opset: int | None) -> dict[str, Any]:
        if opset is not None:
            raise UsageError("Only an ONNX network has an opset.")
        return {}

    def encode(self, value: Array) -> Weight:
        if value.dtype != STRING:
            return Weight.of(value)
        offsets = np.cumsum([4 * (value.size + 2), *map(len, value.flat)])
        return Weight.of(np.array([value.size, *offsets], np.int32).tobytes() + b"".join(value.flat))

    def complete(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], stated: Sequence[Stated]
    ) -> tuple[Layer, list[TensorInfo]]:
        results = tflite_operators.typed_results(layer, inputs, stated)
        layer = tflite_operators.with_options(layer, results)
        constants = {name: self.weights[name] for name in layer.reads if name in self.weights}
        variables = tuple(name for name in layer.reads if name not in constants)
        tensors = {info.name: info for info in (*inputs, *results) if info}
        alone = Graph("tflite", self.name, variables, layer.outputs, (layer,), tensors, constants)
        if all(info.quantization is None or info.quantization.axis is None for info in results):
            validate(alone)  # it cannot judge several scales until the shape is known
        return layer, tflite_shapes.shaped_results(alone)

    def copy(self, x: TensorInfo) -> TensorInfo:
        stated = Stated(x.dtype, x.shape, x.quantization)
        return self.emit("RESHAPE", [x, self._helper("SHAPE", x)], {}, [stated])[0]

    def elementwise(self, kind: str, operands: Sequence[TensorInfo], **attributes: Any) -> TensorInfo:
        if kind in ("maximum", "minimum"):
            operands = self._quantized_alike(operands)
        return self._main_layer(_operator(kind), *operands, **attributes)

    def convolve(
        self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None, window: Window, depthwise: bool
    ) -> TensorInfo:
        assert weights.static_shape is not None
        count = weights.static_shape[3 if depthwise else 0]
        bias = bias or constant_bias(self, np.zeros(count), x, weights, count)  # LiteRT insists on one
        options = _steps(window) | {
            "dilation_h_factor": window.dilation[0],
            "dilation_w_factor": window.dilation[1],
        }
        if depthwise:
            options["depth_multiplier"] = count // channels_of(x)
        if window.pads is not None and not _is_built_in(window):
            x = self._padded(x, window.pads)
        op = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
        return self._main_layer(op, x, weights, bias, **options)

    def fully_connect(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None) -> TensorInfo:
        return self._main_layer("FULLY_CONNECTED", x, weights, bias, keep_num_dims=True)

    def max_pool(self, x: TensorInfo, window: Window) -> TensorInfo:
        if window.pads is not None and not _is_built_in(window):
            assert x.dtype is not None
            lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
            x = self._padded(x, window.pads, self.constant(np.array(lowest, x.dtype), x.quantization))
        return self._main_layer("MAX_POOL_2D", x, **_pooling(window))

    def average_pool(self, x: TensorInfo, window: Window, count_padding: bool) -> TensorInfo:
        if window.pads == NO_PADS or (window.is_same and not count_padding):
            return self._main_layer("AVERAGE_POOL_2D", x, **_pooling(window))
        if window.pads is None:
            raise Mismatch('with a stride, "same" padding can be counted only at a fixed height and width')
        options = _pooling(window) | {"padding": "VALID"}
        if count_padding:
            return self._main_layer("AVERAGE_POOL_2D", self._padded(x, window.pads), **options)
        # TFLite leaves out only its own kind of padding. So divide by the share of each window that is
        # image, and in floats, where that does not magnify a rounding error.
        real = self._helper("DEQUANTIZE", x) if x.quantization else x
        (means,) = self.emit("AVERAGE_POOL_2D", [self._padded(real, window.pads)], options, [Stated()])
        shares = self._helper("AVERAGE_POOL_2D", self._padded(self._ones(real), window.pads), **options)
        result = self._helper("DIV", means, shares)
        if x.quantization is None:
            return result
        stated = Stated(x.dtype, None, self.quantization or x.quantization)
        return self.emit("QUANTIZE", [result], {}, [stated], is_helper=True)[0]

    def reduce(self, kind: str, x: TensorInfo, axes: Sequence[int], keepdims: bool) -> TensorInfo:
        return self._main_layer(_operator(kind), x, self.indices(axes), keep_dims=keepdims)

    def softmax(self, x: TensorInfo, axis: int) -> TensorInfo:
        order = list(range(len(dims(x))))
        if axis == order[-1]:
            return self._main_layer("SOFTMAX", x, beta=1)
        order[axis], order[-1] = order[-1], order[axis]
        swap = self.indices(order)
        result = self._main_layer("SOFTMAX", self._helper("TRANSPOSE", x, swap), beta=1)
        return self._helper("TRANSPOSE", result, swap)

    def quantize(self, x: TensorInfo, dtype: np.dtype[Any], quantization: Quantization) -> TensorInfo:
        check_quantization(TensorInfo(self.name, dtype, x.shape, quantization))
        if x.quantization and (x.quantization.axis, quantization.axis) != (None, None):
            x = self.dequantize(x)
        # No kernel quantizes to int32 from anything but int16, so none can show the shape. TOSA can do it.
        shape = x.shape if dtype == np.int32 else None
        return self.emit("QUANTIZE", [x], {}, [Stated(dtype, shape, quantization)])[0]

    def dequantize(self, x: TensorInfo) -> TensorInfo:
        return self.emit("DEQUANTIZE", [x], {}, [Stated()])[0]

    def split(self, x: TensorInfo, parts: int | Sequence[int], axis: int) -> list[TensorInfo]:
        if isinstance(parts, int):
            op, count, inputs = "SPLIT", parts, [self.indices(axis), x]
        else:
            op, count, inputs = "SPLIT_V", len(parts), [x, self.indices(parts), self.indices(axis)]
        results = self.emit(op, inputs, {"num_splits": count}, [Stated()] * count)
        return [self._requantized(part, self.quantization) for part in results]

    def concat(self, parts: Sequence[TensorInfo], axis: int) -> TensorInfo:
        return self._main_layer("CONCATENATION", *self._quantized_alike(parts), axis=axis)

    def reshape(self, x: TensorInfo, shape: Sequence[int]) -> TensorInfo:
        return self._main_layer("RESHAPE", x, self.indices(shape))

    def transpose(self, x: TensorInfo, order: Sequence[int]) -> TensorInfo:
        return self._main_layer("TRANSPOSE", x, self.indices(order))

    def _main_layer(self, op: str, *inputs: TensorInfo | None, **options: Any) -> TensorInfo:
        """Its result is quantized as the caller asked, by the operator itself where that can."""
        rescales = op not in _NOT_RESCALING and op not in _WITH_FIXED_RANGE
        (result,) = self.emit(
            op, inputs, options, [Stated(quantization=self.quantization if rescales else None)]
        )
        return self._requantized(result, self.quantization)

    def _helper(self, op: str, *inputs: TensorInfo, **options: Any) -> TensorInfo:
        return self.emit(op, inputs, options, [Stated()], is_helper=True)[0]

    def _requantized(self, x: TensorInfo, quantization: Quantization | None) -> TensorInfo:
        if quantization in (None, x.quantization):
            return x
        return self.emit("QUANTIZE", [x], {}, [Stated(quantization=quantization)], is_helper=True)[0]

    def _quantized_alike(self, operands: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [self._requantized(x, self.quantization or operands[0].quantization) for x in operands]

    def _padded(self, image: TensorInfo, pads: Pads, value: TensorInfo | None = None) -> TensorInfo:
        amounts = self.indices([(0, 0), *pads, (0, 0)])
        return self._helper("PADV2", image, amounts, value) if value else self._helper("PAD", image, amounts)

    def _ones(self, image: TensorInfo) -> TensorInfo:
        _, height, width, _ = dims(image)
        if isinstance(height, int) and isinstance(width, int):
            return self.constant(np.ones((1, height, width, 1), image.dtype))
        return self._helper("ADD", self._helper("ZEROS_LIKE", image), self.constant(np.ones((), image.dtype)))


def _is_built_in(window: Window) -> bool:
    return window.is_same or window.pads == NO_PADS


def _steps(window: Window) -> dict[str, Any]:
    padding = "SAME" if window.is_same and window.pads != NO_PADS else "VALID"
    return {"padding": padding, "stride_h": window.stride[0], "stride_w": window.stride[1]}


def _pooling(window: Window) -> dict[str, Any]:
    return _steps(window) | {"filter_height": window.size[0], "filter_width": window.size[1]}
