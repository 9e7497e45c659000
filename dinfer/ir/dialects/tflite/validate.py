"""Refuses well-formed TFLite graphs that are invalid. LiteRT aborts the process on many of them."""

import math

import numpy as np

from dinfer.errors import ModelError
from dinfer.ir.dialects.tflite import operands, tensors
from dinfer.ir.dialects.tflite.facts import CUSTOM
from dinfer.ir.graph import STRING, Graph, Layer, TensorInfo, Weight
from dinfer.ir.graph.check import check_dataflow

# LiteRT's kernels count elements in 32 bits.
MAX_ELEMENTS = 2**31 - 1

_POSITIVE_OPTIONS = ("stride_", "dilation_", "filter_", "block_size", "num_splits")
_PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE", "FULLY_CONNECTED", "MUL", "TRANSPOSE_CONV"}


def validate(graph: Graph) -> None:
    check_dataflow(graph)
    for info in graph.tensors.values():
        if math.prod(tensors.stored_shape(info)) > MAX_ELEMENTS:
            raise ModelError(f"the tensor {info.name!r} has more than {MAX_ELEMENTS} elements")
        _check_quantization(graph, info)
    for name, weight in graph.constants.items():
        _check_constant(graph.tensors[name], weight)
    for layer in graph.layers:
        _check_operands(layer)
        _check_options(layer)


def _check_quantization(graph: Graph, info: TensorInfo) -> None:
    quantization, shape = info.quantization, tensors.stored_shape(info)
    if quantization is None or info.dtype is None or info.dtype.kind == "f":
        return
    scales, zero_points, axis = quantization.scales, quantization.zero_points, quantization.axis
    # Weights that are all zero, in a channel or throughout, can have the scale zero.
    may_be_zero = axis is not None or (0 in scales and _is_only_a_factor(graph, info.name))
    problem = None
    if len(zero_points) != len(scales):
        problem = f"{len(scales)} scales but {len(zero_points)} zero points"
    elif axis is not None and not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        problem = f"{len(scales)} scales along axis {axis} of the shape {list(shape)}"
    elif not all(math.isfinite(scale) and (scale > 0 or (scale == 0 and may_be_zero)) for scale in scales):
        problem = "a scale that is not a positive number"
    elif info.dtype.kind in "iu":
        limits = np.iinfo(info.dtype)
        if not limits.min <= min(zero_points) <= max(zero_points) <= limits.max:
            problem = f"a zero point outside the range of {info.dtype}"
    if problem:
        raise ModelError(f"the tensor {info.name!r} has {problem}")


def _is_only_a_factor(graph: Graph, name: str) -> bool:
    return name in graph.constants and all(
        layer.op_type in _PRODUCTS for layer in graph.consumers.get(name, ())
    )


def _check_constant(info: TensorInfo, weight: Weight) -> None:
    if info.dtype is None:
        return
    shape = tensors.stored_shape(info)
    count = math.prod(shape)
    if "sparsity" in info.details:
        try:
            count = len(tensors.sparse_positions(info.details["sparsity"], shape))
        except (LookupError, ValueError) as error:
            raise ModelError(f"the sparse constant {info.name!r} has invalid indices") from error
    needed = (count + 2) * 4 if info.dtype == STRING else tensors.encoded_bytes(info.dtype, count)
    if count and weight.length < needed:
        raise ModelError(
            f"the constant {info.name!r} has {weight.length} bytes, "
            f"but {info.dtype} {list(shape)} takes {needed}"
        )
    if count and info.dtype == STRING:
        stated, *offsets = np.frombuffer(weight.view(), np.int32, count + 2).tolist()
        bounds = [needed, *offsets, weight.length]
        if stated != count or bounds != sorted(bounds):
            raise ModelError(f"the string constant {info.name!r} has invalid offsets")


def _check_operands(layer: Layer) -> None:
    if layer.op_type.startswith(CUSTOM):
        return
    if operands.lacks_an_input(layer.op_type, layer.inputs):
        raise ModelError(f"layer {layer.name!r} ({layer.op_type}) lacks a required input")
    if operands.lacks_an_output(layer.op_type, layer.outputs):
        raise ModelError(f"layer {layer.name!r} ({layer.op_type}) lacks an output")


def _check_options(layer: Layer) -> None:
    if layer.op_type in ("SPLIT", "SPLIT_V") and layer.attributes.get("num_splits") != len(layer.outputs):
        raise ModelError(f"layer {layer.name!r} ({layer.op_type}) does not have num_splits outputs")
    for key, value in layer.attributes.items():
        if key.startswith(_POSITIVE_OPTIONS) and isinstance(value, int) and value <= 0:
            raise ModelError(f"layer {layer.name!r} ({layer.op_type}) has {key} = {value}")
