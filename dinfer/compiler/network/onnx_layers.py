"""The named layers in ONNX's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from dinfer.compiler.network import onnx_operators
from dinfer.compiler.network.arguments import check_quantization, dims, require
from dinfer.compiler.network.emitter import Emitter, Stated
from dinfer.compiler.network.operands import channels_of
from dinfer.compiler.network.window import Window
from dinfer.errors import UsageError
from dinfer.ir.graph import STRING, Array, Layer, Quantization, TensorInfo, Weight
from dinfer.ir.graph.strings import pack_strings

# From 21 on, onnxruntime fails to load a graph with a Transpose next to an int8 QuantizeLinear.
DEFAULT_OPSET = 20
_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_DEPTHWISE_AS_GROUPS = (3, 0, 1, 2)

# The others are spelled as the method is, in CamelCase.
_OPERATORS = {
    "negative": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}


def _operator(kind: str) -> str:
    return _OPERATORS.get(kind) or kind.title().replace("_", "")


class OnnxEmitter(Emitter):
    whole = np.int64

    @staticmethod
    def graph_details(opset: int | None) -> dict[str, Any]:
        opset, latest = DEFAULT_OPSET if opset is None else opset, onnx.defs.onnx_opset_version()
        if type(opset) is not int or not DEFAULT_OPSET <= opset <= latest:
            raise UsageError(f"A network's opset is from {DEFAULT_OPSET} to {latest}, not {opset!r}.")
        ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        return {"ir_version": ir_version, "opsets": {"": opset}, "functions": ()}

    def encode(self, value: Array) -> Weight:
        return Weight.of(pack_strings(value) if value.dtype == STRING else value)

    def complete(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], stated: Sequence[Stated]
    ) -> tuple[Layer, list[TensorInfo]]:
        opsets = self.details["opsets"] = onnx_operators.with_domain(self.details["opsets"], layer)
        return onnx_operators.complete(layer, list(filter(None, inputs)), self.weights, stated, opsets)

    def admit(self, operand: TensorInfo) -> None:
        super().admit(operand)
        require(
            operand.quantization is None,
            f'ONNX cannot compute on the quantized {operand.name!r}: dequantize it, or use Network("tflite")',
        )

    def copy(self, x: TensorInfo) -> TensorInfo:
        return self._one("Identity", x)

    def elementwise(self, kind: str, operands: Sequence[TensorInfo], **attributes: Any) -> TensorInfo:
        if kind == "not_equal":
            return self._one("Not", self._one("Equal", *operands), is_helper=True)
        if kind == "relu6":
            bounds = (self.constant(np.array(bound, operands[0].dtype)) for bound in (0, 6))
            return self._one("Clip", *operands, *bounds)
        return self._one(_operator(kind), *operands, **attributes)

    def convolve(
        self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None, window: Window, depthwise: bool
    ) -> TensorInfo:
        filters = self._reordered(weights, _DEPTHWISE_AS_GROUPS if depthwise else _CHANNELS_FIRST)
        assert filters.static_shape is not None
        group = channels_of(x) // filters.static_shape[1]
        operands = filter(None, (filters, bias))
        return self._slide("Conv", x, window, *operands, group=group, dilations=window.dilation)

    def fully_connect(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None) -> TensorInfo:
        if len(dims(x)) == 2:
            return self._one("Gemm", *filter(None, (x, weights, bias)), transB=1)
        product = self._one("MatMul", x, self._reordered(weights, (1, 0)))
        return product if bias is None else self._one("Add", product, bias, is_helper=True)

    def max_pool(self, x: TensorInfo, window: Window) -> TensorInfo:
        return self._slide("MaxPool", x, window)

    def average_pool(self, x: TensorInfo, window: Window, count_padding: bool) -> TensorInfo:
        return self._slide("AveragePool", x, window, count_include_pad=count_padding)

    def reduce(self, kind: str, x: TensorInfo, axes: Sequence[int], keepdims: bool) -> TensorInfo:
        return self._one(_operator(kind), x, self.indices(axes), keepdims=keepdims)

    def softmax(self, x: TensorInfo, axis: int) -> TensorInfo:
        return self._one("Softmax", x, axis=axis)

    def quantize(self, x: TensorInfo, dtype: np.dtype[Any], quantization: Quantization) -> TensorInfo:
        check_quantization(TensorInfo(self.name, dtype, x.shape, quantization))
        source = self.dequantize(x) if x.quantization else x
        return self._convert("QuantizeLinear", source, dtype, quantization, Stated(quantization=quantization))

    def dequantize(self, x: TensorInfo) -> TensorInfo:
        assert x.quantization is not None
        return self._convert("DequantizeLinear", x, x.dtype, x.quantization, Stated())

    def split(self, x: TensorInfo, parts: int | Sequence[int], axis: int) -> list[TensorInfo]:
        if isinstance(parts, int):
            return self.emit("Split", [x], {"axis": axis, "num_outputs": parts}, [Stated()] * parts)
        # ONNX's inference gives up on these where the whole has a free length.
        stated = [Stated(shape=(*dims(x)[:axis], size, *dims(x)[axis + 1 :])) for size in parts]
        return self.emit("Split", [x, self.indices(parts)], {"axis": axis}, stated)

    def concat(self, parts: Sequence[TensorInfo], axis: int) -> TensorInfo:
        return self._one("Concat", *parts, axis=axis)

    def reshape(self, x: TensorInfo, shape: Sequence[int]) -> TensorInfo:
        return self._one("Reshape", x, self.indices(shape), allowzero=0 in shape)

    def transpose(self, x: TensorInfo, order: Sequence[int]) -> TensorInfo:
        return self._one("Transpose", x, perm=order)

    def _one(self, op: str, *inputs: TensorInfo, is_helper: bool = False, **attributes: Any) -> TensorInfo:
        return self.emit(op, inputs, attributes, [Stated()], is_helper)[0]

    def _reordered(self, x: TensorInfo, order: Sequence[int]) -> TensorInfo:
        if (value := self.value_of(x)) is not None:
            return self.constant(value.transpose(order))
        return self._one("Transpose", x, perm=order, is_helper=True)

    def _slide(
        self, op: str, image: TensorInfo, window: Window, *operands: TensorInfo, **attributes: Any
    ) -> TensorInfo:
        if window.pads is not None:
            attributes["pads"] = [amounts[side] for side in (0, 1) for amounts in window.pads]
        else:
            # onnxruntime refuses the first, and for the second its pools work out a negative padding.
            skips = any(1 < taps < step for taps, step in zip(window.size, window.stride, strict=True))
            require(
                max(window.dilation) == 1 and not skips,
                'with this stride, "same" padding needs a fixed height and width: give the amounts',
            )
            attributes["auto_pad"] = "SAME_UPPER"
        planes = self._reordered(image, _CHANNELS_FIRST)
        result = self._one(
            op, planes, *operands, kernel_shape=window.size, strides=window.stride, **attributes
        )
        return self._reordered(result, _CHANNELS_LAST)

    def _convert(
        self, op: str, x: TensorInfo, dtype: np.dtype[Any] | None, quantization: Quantization, result: Stated
    ) -> TensorInfo:
        shape = () if quantization.axis is None else (-1,)
        scales = self.constant(np.array(quantization.scales, np.float32).reshape(shape))
        zeros = self.constant(np.array(quantization.zero_points, dtype).reshape(shape))
        attributes = {} if quantization.axis is None else {"axis": quantization.axis}
        return self.emit(op, [x, scales, zeros], attributes, [result])[0]
