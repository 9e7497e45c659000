"""Layers that LiteRT crashes on or gets wrong. They are refused without asking it, and so can fall back."""

from collections.abc import Callable

import numpy as np

from dinfer.ir.dialects.tflite.per_channel import misplaced_scales
from dinfer.ir.graph import Graph, Layer
from dinfer_workers.backends.litert.detections import DETECTOR

_Check = Callable[[Graph, Layer], str | None]


def find_hazard(graph: Graph, layer: Layer) -> str | None:
    for body in layer.bodies:
        for inner in body.layers:
            if inner.op_type == DETECTOR:
                return "LiteRT leaves the unused places of a detector unset"
            if reason := find_hazard(body, inner):
                return reason
    reasons = (check(graph, layer) for ops, check in _CHECKS if layer.op_type in ops.split())
    return misplaced_scales(graph.tensors, layer) or next(filter(None, reasons), None)


def find_wrong_weights(graph: Graph, layer: Layer) -> str | None:
    """For the compilation, since a support query lacks large weights. XNNPACK's layers are not affected."""
    inner = (find_wrong_weights(body, x) for body in layer.bodies for x in body.layers)
    is_plain = layer.op_type.endswith(("LSTM", "RNN", "SVDF"))
    if (is_plain or layer.op_type == "FULLY_CONNECTED") and graph.tensors[
        layer.inputs[0]
    ].dtype == np.float32:
        for name in (name for name in layer.inputs if name in graph.constants):
            dtype = graph.tensors[name].dtype  # old converters label int8 weights uint8
            is_read = dtype == np.uint8 or (dtype == np.int8 and is_plain)
            if is_read and np.frombuffer(graph.constants[name].view(), np.int8).min(initial=0) == -128:
                return f"LiteRT's hybrid kernels get a weight of -128 wrong, and {name!r} has one"
    return next(filter(None, inner), None)


def _no_bias(_graph: Graph, layer: Layer) -> str | None:
    return "LiteRT crashes on it without a bias operand" if len(layer.inputs) < 3 else None


def _odd_shape_operand(graph: Graph, layer: Layer) -> str | None:
    shape = graph.tensors[layer.inputs[1]] if len(layer.inputs) > 1 else None
    if shape is not None and shape.dtype != np.int32 and "new_shape" not in layer.attributes:
        return f"its shape operand is {shape.dtype}, not int32"
    return None


def _slice_by_offset(graph: Graph, layer: Layer) -> str | None:
    data, begin = (graph.tensors[name].shape or () for name in layer.inputs[:2])
    masked = any(value for key, value in layer.attributes.items() if key.endswith("_mask"))
    if layer.attributes.get("offset") and (masked or begin != (len(data),)):
        return "LiteRT crashes on `offset` with a mask, or with fewer ranges than axes"
    return None


def _unscalable_sum(graph: Graph, layer: Layer) -> str | None:
    """It brings the operands to a common scale, and asserts that each multiplier lies between 0 and 1."""
    infos = [graph.tensors[name] for name in (*layer.inputs[:2], layer.outputs[0])]
    dtype = infos[2].dtype
    is_sum = layer.op_type == "ADD"  # which alone has a kernel for plain int16
    scales = [info.quantization.scales[0] for info in infos if info.quantization]
    if dtype not in (np.int8, np.uint8, np.int16) or (dtype == np.int16 and not scales and is_sum):
        return None
    if len(scales) < 3:
        return f"its {dtype} tensors are not all quantized"
    headroom = 1 << (15 if dtype == np.int16 else 20)
    return (
        "its output's scale is too small for its inputs'"
        if 2 * max(scales[:2]) >= headroom * scales[2]
        else None
    )


def _unscalable_comparison(graph: Graph, layer: Layer) -> str | None:
    infos = [graph.tensors[name] for name in layer.inputs]
    if any(info.dtype in (np.int8, np.uint8) and info.quantization is None for info in infos):
        return "LiteRT compares 8-bit tensors only if they are quantized"
    if layer.op_type == "NOT_EQUAL" and any(x.dtype == np.int16 and not x.quantization for x in infos):
        return "LiteRT finds all int16 values unequal unless they are quantized"
    rescaled = (np.int8, np.uint8, *([np.int16] if layer.op_type in ("EQUAL", "NOT_EQUAL") else []))
    if any(x.dtype in rescaled and x.quantization and max(x.quantization.scales) >= 1 for x in infos):
        return "LiteRT cannot compare tensors whose scale is 1 or more"
    return None


def _diagonal_of_another_width(graph: Graph, layer: Layer) -> str | None:
    dtype = graph.tensors[layer.inputs[0]].dtype
    if dtype is None or dtype.itemsize == 4 or dtype in (np.int8, np.uint8, np.int16, np.int64):
        return None
    return f"LiteRT would read and write its {dtype} values as float32"


def _needs_quantized(*dtypes: str) -> _Check:
    def check(graph: Graph, layer: Layer) -> str | None:
        for info in (graph.tensors[name] for name in (*layer.reads, *layer.writes)):
            if info.dtype is not None and info.dtype.name in dtypes and info.quantization is None:
                return f"LiteRT takes {info.dtype} here only if it is quantized, and {info.name!r} is not"
        return None

    return check


def _widens(graph: Graph, layer: Layer, source: str, result: str) -> bool:
    ends = graph.tensors[layer.inputs[0]], graph.tensors[layer.outputs[0]]
    return [str(info.dtype) for info in ends] == [source, result]


def _int16_sums_with_no_bias(graph: Graph, layer: Layer) -> str | None:
    if _widens(graph, layer, "uint8", "int16") and not any(layer.inputs[2:]):
        return "LiteRT's plain kernel from uint8 to int16 crashes without a bias"
    return None


def _int16_product_of_bytes(graph: Graph, layer: Layer) -> str | None:
    if _widens(graph, layer, "int8", "int16"):
        return "LiteRT writes int32 values into its int16 result, and beyond it"
    return None


def _odd_weights(graph: Graph, layer: Layer) -> str | None:
    """Its kernels check little of this, and compute as if the weights were as converters make them."""
    op, weights = layer.op_type, graph.tensors[layer.inputs[1]]
    is_hybrid = graph.tensors[layer.inputs[2 if op == "TRANSPOSE_CONV" else 0]].dtype == np.float32
    if weights.quantization is None or weights.dtype in (np.float32, np.uint8):
        return None
    is_per_channel, is_product = (
        weights.quantization.axis is not None,
        op in ("BATCH_MATMUL", "FULLY_CONNECTED"),
    )
    if any(weights.quantization.zero_points) and (is_per_channel or is_hybrid or not is_product):
        return f"LiteRT ignores the zero point of its {weights.dtype} weights"
    if weights.dtype == np.int16 and not is_product:
        return "LiteRT reads its int16 weights as int8"
    producer = graph.producers.get(weights.name)
    is_fixed = weights.name in graph.constants or (producer is not None and producer.op_type == "DENSIFY")
    if is_product and is_hybrid and not is_fixed:
        return "LiteRT goes wrong on hybrid weights that are not constant"
    if op == "BATCH_MATMUL" and is_per_channel and not is_hybrid:
        return "LiteRT gives zeros for weights with a scale for each channel"
    if op == "DEPTHWISE_CONV_2D" and is_hybrid and not is_per_channel and (weights.shape or (1,))[-1] != 1:
        return "LiteRT reads a scale for each channel of hybrid weights, and they have only one"
    return None


def _unlike_scales(*dtypes: str) -> _Check:
    """For kernels that work on the stored values, with no check that those mean the same."""

    def check(graph: Graph, layer: Layer) -> str | None:
        infos = (graph.tensors[name] for name in (*layer.reads, *layer.writes))
        found = {info.quantization for info in infos if info.quantization and str(info.dtype) in dtypes}
        return "its tensors differ in quantization, which LiteRT ignores" if len(found) > 1 else None

    return check


def _int16_operand(graph: Graph, layer: Layer) -> str | None:
    is_int16 = graph.tensors[layer.inputs[1]].dtype == np.int16
    return "LiteRT gets it wrong in int16" if is_int16 else None


def _shifted_result(*dtypes: str) -> _Check:
    def check(graph: Graph, layer: Layer) -> str | None:
        info = graph.tensors[layer.outputs[0]]
        is_shifted = str(info.dtype) in dtypes and info.quantization and any(info.quantization.zero_points)
        return f"LiteRT ignores the zero point of its {info.dtype} result" if is_shifted else None

    return check


def _quantized_quotient(graph: Graph, layer: Layer) -> str | None:
    info = graph.tensors[layer.outputs[0]]
    is_quantized = info.quantization and info.dtype in (np.int8, np.uint8, np.int16)
    return "LiteRT overflows where a quantized quotient is next to nothing" if is_quantized else None


def _detections_read_on(graph: Graph, layer: Layer) -> str | None:
    """Those that leave the interpreter are cleared then."""
    is_read = any(name in graph.consumers for name in layer.outputs[:3])
    return "LiteRT leaves its unused places unset, and another layer reads them" if is_read else None


def _no_axes(graph: Graph, layer: Layer) -> str | None:
    return "LiteRT crashes on an empty list of axes" if graph.tensors[layer.inputs[1]].shape == (0,) else None


def _faulty_bidirectional_rnn(graph: Graph, layer: Layer) -> str | None:
    auxiliary, weights = (*layer.inputs, "", "")[9:11]
    is_hybrid = graph.tensors[layer.inputs[1]].dtype != np.float32
    is_time_major = layer.attributes.get("time_major")
    if auxiliary and not weights and (is_hybrid or not is_time_major):
        return "LiteRT ignores or crashes on an auxiliary input that has no weights"
    if is_hybrid and is_time_major:
        return "LiteRT steps outside the data of a hybrid layer that has time first"
    return None


def _merged_batches(graph: Graph, layer: Layer) -> str | None:
    is_merged = layer.attributes.get("merge_outputs") and not layer.attributes.get("time_major", True)
    if is_merged and (graph.tensors[layer.inputs[0]].shape or ())[:1] != (1,):
        return "LiteRT steps outside its state when it merges outputs that have the batch first"
    return None


_CHECKS: list[tuple[str, _Check]] = [
    ("ADD SUB", _unscalable_sum),
    ("BATCH_MATMUL", _int16_product_of_bytes),
    ("BIDIRECTIONAL_SEQUENCE_LSTM", _merged_batches),
    ("BIDIRECTIONAL_SEQUENCE_RNN", _faulty_bidirectional_rnn),
    ("DEPTHWISE_CONV_2D", _no_bias),
    ("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV", _odd_weights),
    ("CONCATENATION GREATER GREATER_EQUAL LESS LESS_EQUAL", _unlike_scales("int16")),
    (DETECTOR, _detections_read_on),
    ("DIV", _quantized_quotient),
    ("EMBEDDING_LOOKUP PRELU", _int16_operand),
    ("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL", _unscalable_comparison),
    ("FULLY_CONNECTED", _int16_sums_with_no_bias),
    ("GELU", _shifted_result("int16")),
    ("LOG RSQRT SQRT", _needs_quantized("int16")),
    ("MATRIX_DIAG MATRIX_SET_DIAG", _diagonal_of_another_width),
    ("REDUCE_MAX REDUCE_MIN", _unlike_scales("int8", "uint8", "int16")),
    ("RESHAPE", _odd_shape_operand),
    ("REVERSE_V2", _no_axes),
    ("SOFTMAX", _needs_quantized("int8", "uint8")),
    ("SOFTMAX", _shifted_result("uint8")),
    ("SQUARED_DIFFERENCE", _needs_quantized("int8")),
    ("STRIDED_SLICE", _slice_by_offset),
]
