"""Layers that OpenVINO crashes on or gets wrong. They are refused without asking it, and so can fall back."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dinfer.backend import Graph, Layer, TensorInfo
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.dialects.constants import plain_integers, plain_value
from dinfer.ir.dialects.tflite.operands import SHAPED_BY
from dinfer.ir.dialects.tflite.per_channel import misplaced_scales
from dinfer_workers.backends.checks import dependent_on_values
from dinfer_workers.backends.index_checks import unchecked_indices

_Check = Callable[[Graph, Layer], str | None]

_DTYPES = set("bool float16 float32 int8 int16 int32 int64 uint8 uint16".split())
_LONGEST_SHAPE = 8
_PADS = {"Pad", "PAD", "PADV2"}
_KEEP_INTEGERS = _PADS | set(
    "Concat MaxPool Relu Reshape Slice Split Squeeze Transpose Unsqueeze "
    "CONCATENATION EXPAND_DIMS MAX_POOL_2D RELU RESHAPE SLICE SPLIT SQUEEZE STRIDED_SLICE TRANSPOSE".split()
)

# The operands whose values decide the shape of the result.
_SHAPED_BY = SHAPED_BY | {
    op: places
    for places, ops in {
        (0,): "BlackmanWindow ConstantOfShape HammingWindow HannWindow NonZero",
        (
            1,
        ): "AffineGrid CenterCropPad Compress Expand OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
        "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape Split Squeeze Tile TopK "
        "Unsqueeze Upsample com.microsoft:Pad",
        (1, 2): "Col2Im",
        (1, 3): "Pad STFT",
        (0, 1, 2): "Range com.microsoft:Range",
        (1, 2, 3): "Resize",
        (1, 2, 3, 4): "Slice",
    }.items()
    for op in ops.split()
}
# The operators beyond ONNX's own that it reads as onnxruntime does, each with the options that it heeds.
_EXTENSIONS = {
    **dict.fromkeys(
        "BiasAdd BiasGelu DynamicQuantizeMatMul FastGelu GatherND Gelu MatMulIntegerToFloat".split(), ""
    ),
    "Attention": "num_heads unidirectional",
    "DequantizeLinear": "axis",
    "FusedConv": "activation activation_params auto_pad dilations group kernel_shape pads strides",
    "FusedGemm": "activation activation_alpha alpha beta transA transB",
    "FusedMatMul": "alpha transA transB",
    "MatMulNBits": "K N accuracy_level bits block_size",
    "MultiHeadAttention": "mask_filter_value num_heads scale unidirectional",
    "Pad": "mode",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "SkipLayerNormalization": "epsilon",
    "SkipSimplifiedLayerNormalization": "epsilon",
    "Trilu": "upper",
}


def shaped_by_values(graph: Graph, varying: set[str]) -> dict[str, str]:
    """If a shape that it works out during a run is invalid, OpenVINO goes on with an empty or a stale one.

    Shapes that follow from those of the inputs are checked beforehand. `varying` are the other tensors.
    """
    reasons = {}
    for layer in graph.layers:
        for place, name in enumerate(layer.inputs):
            if name in varying and place in _SHAPED_BY.get(layer.op_type, ()):
                reasons[layer.name] = f"OpenVINO can go wrong on a shape that the values of {name!r} decide"
        for body in layer.bodies:
            inner = dependent_on_values(body, varying if layer.captures else ())
            reasons.update((layer.name, reason) for reason in shaped_by_values(body, inner).values())
    return reasons


def find_hazard(graph: Graph, layer: Layer) -> str | None:
    if Trait.HIDDEN_STATE in get_dialect(graph.dialect).traits(graph, layer):
        return "it keeps no resource variables or tables"
    if any(item.before == item.after and item.before in layer.reads for item in graph.state):
        return "it does not update state in place"
    for name in (*layer.reads, *layer.writes):
        if reason := _odd_tensor(graph.tensors[name], is_constant=name in graph.constants):
            return reason
    for body in layer.bodies:
        captured = {name: graph.constants[name] for name in layer.captures if name in graph.constants}
        tensors = {name: graph.tensors[name] for name in layer.captures} | dict(body.tensors)
        visible = replace(body, tensors=tensors, constants={**captured, **body.constants})
        for inner in body.layers:
            if reason := find_hazard(visible, inner):
                return reason
    checks = (_odd_extension, _wide_constant, *(x for ops, x in _CHECKS if layer.op in ops))
    reason = next(filter(None, (check(graph, layer) for check in checks)), None)
    return reason or misplaced_scales(graph.tensors, layer) or unchecked_indices(layer)


def _odd_extension(_graph: Graph, layer: Layer) -> str | None:
    """It skips, with no error, the options that it does not know. Most of its QLinear operators are wrong."""
    domain, _, name = layer.op_type.rpartition(":")
    if domain != "com.microsoft":
        return None
    if name not in _EXTENSIONS:
        return "OpenVINO is not known to compute it as onnxruntime does"
    options = {key: value for key, value in layer.attributes.items() if value or isinstance(value, float)}
    unheeded = options.keys() - _EXTENSIONS[name].split()
    if name == "FusedGemm" and options.get("activation") not in (b"Relu", b"LeakyRelu"):
        unheeded.add("activation")
    return f"OpenVINO ignores or misreads its `{min(unheeded)}`" if unheeded else None


def _wide_constant(graph: Graph, layer: Layer) -> str | None:
    """The bounds of a slice mean the same when they are clamped to 32 bits."""
    for name in layer.inputs[:1] if layer.op_type in ("Slice", "STRIDED_SLICE") else layer.reads:
        value = plain_value(graph, name) if name and graph.tensors[name].dtype == np.int64 else None
        if value is not None and not np.array_equal(value, value.astype(np.int32)):
            return f"OpenVINO holds int64 in 32 bits, and {name!r} has a larger value"
    return None


def _odd_tensor(info: TensorInfo, is_constant: bool) -> str | None:
    if info.dtype is None:
        return f"{info.name!r} is not a tensor of a known type"
    if info.dtype.name not in _DTYPES:
        return f"it does not compute in {'strings' if info.dtype.hasobject else info.dtype}"
    if info.shape is None:
        return f"the rank of {info.name!r} is unknown"
    if info.quantization and info.dtype.kind in "iu" and info.dtype.itemsize > 2 and not is_constant:
        return f"OpenVINO misreads quantized {info.dtype} values"
    return None


def _dtype(graph: Graph, name: str) -> str:
    return str(graph.tensors[name].dtype)


def _feeders(graph: Graph, layer: Layer) -> Iterator[Layer]:
    """The layers before it, as far back as the first that does more than move or pick values."""
    while producer := graph.producers.get(layer.inputs[0]):
        yield (layer := producer)
        if layer.op_type not in _KEEP_INTEGERS:
            return


def _is_quantized(graph: Graph, layer: Layer) -> bool:
    """OpenVINO computes in integers on what was dequantized, too."""
    traits = get_dialect(graph.dialect).traits
    return graph.tensors[layer.inputs[0]].quantization is not None or any(
        Trait.DEQUANTIZE in traits(graph, feeder) for feeder in _feeders(graph, layer)
    )


def _always(reason: str) -> _Check:
    return lambda _graph, _layer: reason


def _if_quantized(graph: Graph, layer: Layer) -> str | None:
    return "OpenVINO gets it wrong on quantized values" if _is_quantized(graph, layer) else None


def _ignores(**defaults: Any) -> _Check:
    def check(_graph: Graph, layer: Layer) -> str | None:
        given = (key for key, default in defaults.items() if layer.attributes.get(key, default) != default)
        return next((f"OpenVINO ignores or misreads its `{key}`" for key in given), None)

    return check


def _through_floats(graph: Graph, layer: Layer) -> str | None:
    """Arithmetic on shapes is let through: sizes stay below 2²⁴."""
    info = graph.tensors[layer.inputs[0]]
    is_shape = info.static_shape is not None and len(info.static_shape) <= 1
    if _dtype(graph, info.name) not in ("int32", "int64") or (
        is_shape and math.prod(info.static_shape or ()) <= _LONGEST_SHAPE
    ):
        return None
    return "OpenVINO computes it in float32, which rounds large integers"


def _on_integers(graph: Graph, layer: Layer) -> str | None:
    dtype = _dtype(graph, layer.inputs[0])
    return None if dtype.startswith("float") else f"OpenVINO gets it wrong in {dtype}"


def _on_bytes(graph: Graph, layer: Layer) -> str | None:
    return _on_integers(graph, layer) if _dtype(graph, layer.inputs[0]) in ("int8", "uint8") else None


def _on_narrow_integers(graph: Graph, layer: Layer) -> str | None:
    info = graph.tensors[layer.inputs[0]]
    if _dtype(graph, info.name) in ("int8", "uint8", "int16", "uint16") and not info.quantization:
        return f"OpenVINO does not wrap around what does not fit {info.dtype}"
    return None


def _narrowing_cast(graph: Graph, layer: Layer) -> str | None:
    source, result = _dtype(graph, layer.inputs[0]), _dtype(graph, layer.outputs[0])
    if source not in (result, "bool") and result in ("int8", "uint8", "int16", "uint16"):
        return f"OpenVINO clamps what does not fit {result}, which should wrap around"
    return None


def _varying_operand(graph: Graph, layer: Layer) -> str | None:
    operand = (*layer.inputs, "")[1]
    if operand and operand not in graph.constants:
        return f"OpenVINO crashes or goes wrong unless {operand!r} is constant"
    return None


def _negative_pads(graph: Graph, layer: Layer) -> str | None:
    pads = layer.attributes.get("pads") or plain_integers(graph, (*layer.inputs, "")[1]) or ()
    return "OpenVINO can crash on negative pads" if min(pads, default=0) < 0 else None


def _empty_operand(graph: Graph, layer: Layer) -> str | None:
    is_empty = any(0 in (graph.tensors[name].shape or ()) for name in layer.reads)
    return "OpenVINO crashes or goes wrong on an empty operand" if is_empty else None


def _padded_integer_average(graph: Graph, layer: Layer) -> str | None:
    options = layer.attributes
    if graph.dialect == "tflite":
        is_padded = options.get("padding", 0) == 0  # SAME
    else:
        is_padded = any(options.get("pads", ())) or options.get("auto_pad", b"").startswith(b"SAME")
    is_padded = is_padded or any(feeder.op_type in _PADS for feeder in _feeders(graph, layer))
    is_wrong = is_padded and _is_quantized(graph, layer)
    return "OpenVINO pads quantized values with the wrong zero" if is_wrong else None


def _window_past_the_end(graph: Graph, layer: Layer) -> str | None:
    """Rounding up, OpenVINO keeps a last window that starts beyond the input, and miscounts its overhang."""
    options = layer.attributes
    if not options.get("ceil_mode"):
        return None
    size = options["kernel_shape"]
    strides, ends = options.get("strides", (1,) * len(size)), options.get("pads", (0,) * 2 * len(size))
    may_start_outside = any(s + e > k for k, s, e in zip(size, strides, ends[len(size) :], strict=True))
    if may_start_outside or options.get("count_include_pad"):
        return "OpenVINO misreads its `ceil_mode`"
    return None


def _odd_weights(graph: Graph, layer: Layer) -> str | None:
    source, weights = (graph.tensors[name] for name in layer.inputs[:2])
    if str(source.dtype) == "float32" and str(weights.dtype) == "uint8":
        return "OpenVINO takes these uint8 weights as unsigned, while LiteRT takes them as signed"
    is_unpacked = weights.name in graph.producers and graph.producers[weights.name].op_type == "DENSIFY"
    if weights.quantization and weights.name not in graph.constants and not is_unpacked:
        return "OpenVINO can go wrong on quantized weights that are not constant"
    bias = graph.tensors[layer.inputs[2]].quantization if any(layer.inputs[2:]) else None
    if bias and source.quantization and weights.quantization:
        product = source.quantization.scales[0] * weights.quantization.scales[0]
        if not math.isclose(bias.scales[0], product, rel_tol=0.02):
            return "its bias has a scale of its own, which OpenVINO applies and LiteRT does not"
    return None


def _unlike_scales(graph: Graph, layer: Layer) -> str | None:
    if len({graph.tensors[name].quantization for name in (*layer.reads, *layer.writes)}) > 1:
        return "its tensors differ in quantization, which OpenVINO applies and LiteRT does not"
    return None


def _vector_kept(graph: Graph, layer: Layer) -> str | None:
    is_vector = len(graph.tensors[layer.inputs[0]].shape or ()) == 1
    return _ignores(keep_num_dims=False)(graph, layer) if is_vector else None


def _unsigned_table(graph: Graph, layer: Layer) -> str | None:
    is_hybrid = _dtype(graph, layer.inputs[1]) == "uint8" and _dtype(graph, layer.outputs[0]) == "float32"
    return (
        "OpenVINO takes this uint8 table as unsigned, while LiteRT takes it as signed" if is_hybrid else None
    )


def _peepholes(_graph: Graph, layer: Layer) -> str | None:
    return "OpenVINO gets its peepholes wrong" if any(layer.inputs[7:]) else None


def _unread_carried_value(graph: Graph, layer: Layer) -> str | None:
    """Each would be the layer's result after no turns."""
    if graph.dialect == "onnx":
        body, limits = layer.attributes["body"], [plain_value(graph, x) for x in layer.inputs[:2] if x]
        carried = () if all(x is not None and (x > 0).all() for x in limits) else body.inputs[2:]
    else:
        carried = (body := layer.attributes["body_subgraph_index"]).inputs
    if any(name not in body.consumers and name not in body.outputs for name in carried):
        return "if it takes no turn, OpenVINO gives stale memory for a value that its body does not read"
    return None


def _ops(dialect: str, names: str) -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for name in names.split())


_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_CHECKS: list[tuple[frozenset[str], _Check]] = [
    (
        _ops("onnx", "Attention BitShift DFT HammingWindow NonMaxSuppression Unique")
        | _ops("tflite", "SCATTER_ND"),
        _always("OpenVINO gets some of its forms wrong"),
    ),
    (
        _ops("onnx", _RANDOM) | _ops("tflite", "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM"),
        _always("OpenVINO has a generator of its own, so a seed would give other numbers"),
    ),
    (
        _ops("onnx", "ReduceMax")
        | _ops("tflite", f"{_COMPARISONS} MATRIX_DIAG REDUCE_MAX RELU6 RELU_N1_TO_1 SPACE_TO_BATCH_ND"),
        _if_quantized,
    ),
    (
        _ops("onnx", "Div Mod Pow ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
        | _ops("tflite", "FLOOR_DIV FLOOR_MOD MEAN POW REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"),
        _through_floats,
    ),
    (_ops("onnx", "TopK") | _ops("tflite", "DIV LOG RSQRT SQRT"), _on_integers),
    (_ops("onnx", "Neg ReduceMax") | _ops("tflite", "NEG"), _on_bytes),
    (_ops("onnx", "Abs Add Mul Neg Sub") | _ops("tflite", "ABS ADD MUL NEG SUB"), _on_narrow_integers),
    (_ops("onnx", "Cast") | _ops("tflite", "CAST"), _narrowing_cast),
    (_ops("onnx", "Pad Tile") | _ops("tflite", "TILE"), _varying_operand),
    (_ops("onnx", "Pad"), _negative_pads),
    (_ops("onnx", "ReduceMax") | _ops("tflite", "FILL"), _empty_operand),
    (_ops("onnx", "AveragePool") | _ops("tflite", "AVERAGE_POOL_2D"), _padded_integer_average),
    (_ops("onnx", "AveragePool MaxPool"), _window_past_the_end),
    (_ops("onnx", "LSTM"), _peepholes),
    (_ops("onnx", "Loop") | _ops("tflite", "WHILE"), _unread_carried_value),
    (_ops("onnx", "Resize"), _ignores(antialias=0, exclude_outside=0, keep_aspect_ratio_policy=b"stretch")),
    (_ops("onnx", "RoiAlign"), _ignores(mode=b"avg")),
    (_ops("onnx", "SpaceToDepth"), _ignores(mode=b"DCR")),
    (_ops("tflite", "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"), _odd_weights),
    (_ops("tflite", "EMBEDDING_LOOKUP"), _unsigned_table),
    (_ops("tflite", "FULLY_CONNECTED"), _vector_kept),
    (_ops("tflite", "MAXIMUM MINIMUM"), _unlike_scales),
    (_ops("tflite", "STRIDED_SLICE"), _ignores(offset=False)),
    (_ops("tflite", "TRANSPOSE_CONV"), _ignores(fused_activation_function=0)),
]
