"""Where TFLite's operators take a scale for each channel. Elsewhere LiteRT reads it as zero, or aborts."""

from collections.abc import Mapping

from dinfer.ir.graph import Layer, Quantization, TensorInfo

# The axis of the output channels in the weights, which are operand 1.
_WEIGHT_AXES = {
    "CONV_2D": 0,
    "DEPTHWISE_CONV_2D": 3,
    "EMBEDDING_LOOKUP": 0,
    "FULLY_CONNECTED": 0,
    "TRANSPOSE_CONV": 0,
}
_IGNORE_SCALES = {"CAST", "DENSIFY", "DEQUANTIZE", "RANK", "SHAPE"}
_COPY = set(
    "BROADCAST_TO EXPAND_DIMS GATHER RESHAPE SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE "
    "TILE TRANSPOSE UNPACK".split()
)
_KEEP_CHANNELS_APART = set(
    "CONCATENATION MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2".split()
)


def misplaced_scales(tensors: Mapping[str, TensorInfo], layer: Layer) -> str | None:
    """The reason to refuse a layer that has scales which its operator cannot follow."""
    if (
        not layer.op.startswith("tflite.")
        or layer.bodies
        or layer.op_type in _IGNORE_SCALES
        or ":" in layer.op_type
    ):
        return None
    infos = [tensors[name] for name in (*layer.inputs, *layer.outputs) if name in tensors]
    # Nothing reads the scales of a bias, which is wider, or of floats.
    quantized = {
        x.name: x.quantization for x in infos if x.quantization and x.dtype and x.dtype.itemsize <= 2
    }
    for name, quantization in quantized.items():
        if quantization.axis is not None and not _follows(tensors, layer, name, quantized):
            return (
                f"{name!r} has a scale for each index along axis {quantization.axis}, "
                f"which {layer.op_type} does not take"
            )
    return None


def _follows(
    tensors: Mapping[str, TensorInfo], layer: Layer, name: str, quantized: dict[str, Quantization]
) -> bool:
    op, axis, rank = layer.op_type, quantized[name].axis, len(tensors[name].shape or ())
    if op == "QUANTIZE":
        return layer.inputs[0] not in quantized
    if op in _COPY:
        if op == "GATHER" and name == layer.inputs[0] and layer.attributes.get("axis", 0) % rank == axis:
            return False
        given, made = (
            _pairs([quantized[x] for x in xs if x in quantized]) for xs in (layer.reads, layer.writes)
        )
        return made <= given and (len(given) == 1 or all(x.axis is not None for x in quantized.values()))
    if op in _KEEP_CHANNELS_APART:
        return axis == rank - 1 and len(set(quantized.values())) == 1
    if op == "BATCH_MATMUL":
        weight_axis: int | None = rank - (2 if layer.attributes.get("adj_y") else 1)
    else:
        weight_axis = _WEIGHT_AXES.get(op)
    return axis == weight_axis and layer.inputs[1:2] == (name,) and name != layer.inputs[0]


def _pairs(quantizations: list[Quantization]) -> set[tuple[float, int]]:
    return {pair for each in quantizations for pair in zip(each.scales, each.zero_points, strict=True)}
