"""What dinfer knows about ONNX's operators."""

import math
from collections.abc import Sequence

import onnx

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.dialect import Trait
from dinfer.ir.dialects.onnx.writer import split_op
from dinfer.ir.graph import Graph, Layer, Shape

SHAPE_READERS = {"Shape", "Size"}
SHAPE_ARITHMETIC = set(
    "Add Cast Ceil Concat ConstantOfShape Div Equal Floor Gather Identity Max Min Mod Mul Neg ReduceProd "
    "Reshape Slice Split Squeeze Sub Transpose Unsqueeze Where".split()
)

# For each, the position of the weights among its operands.
_CONVOLUTIONS = {
    "Conv": 1,
    "ConvInteger": 1,
    "ConvTranspose": 1,
    "QLinearConv": 3,
    "com.microsoft:FusedConv": 1,
}
_RECURRENT = {"GRU", "LSTM", "RNN"}
_MATRIX_PRODUCTS = {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"} | {
    f"com.microsoft:{name}"
    for name in "Attention DynamicQuantizeMatMul FusedGemm FusedMatMul MatMulNBits QGemm".split()
}
_QUANTIZING = {"DynamicQuantizeLinear", "QuantizeLinear"} | {
    f"com.microsoft:{name}" for name in "DynamicQuantizeLSTM DynamicQuantizeMatMul QuantizeLinear".split()
}

_TRAITS = {
    op_type: trait
    for trait, op_types in {
        Trait.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        Trait.QUANTIZE: "QuantizeLinear com.microsoft:QuantizeLinear",
        Trait.DEQUANTIZE: "DequantizeLinear com.microsoft:DequantizeLinear",
        Trait.OPENS_INTEGER_GROUP: "DynamicQuantizeLinear",
        Trait.ACTIVATION: "Clip Relu",
        Trait.SHAPE_OF: " ".join(SHAPE_READERS),
        Trait.HEAVY: " ".join([*_CONVOLUTIONS, *_RECURRENT, *_MATRIX_PRODUCTS]),
    }.items()
    for op_type in op_types.split()
}
_TRAITS["MatMulInteger"] |= Trait.OPENS_INTEGER_GROUP
_TRAITS["ConvInteger"] |= Trait.OPENS_INTEGER_GROUP
_TRAITS |= {name: _TRAITS.get(name, Trait.NONE) | Trait.AMPLIFIES_ROUNDING for name in _QUANTIZING}


def traits(graph: Graph, layer: Layer) -> Trait:
    found = _TRAITS.get(layer.op_type, Trait.NONE)
    return found | Trait.RANDOM if any(map(_may_be_random, layer.walk())) else found


def _may_be_random(layer: Layer) -> bool:
    if layer.op_type in _TRAITS:
        return Trait.RANDOM in _TRAITS[layer.op_type]
    if layer.op_type == "Dropout":
        return _may_be_training(layer)
    domain, op_type = split_op(layer)
    return not onnx.defs.has(op_type, domain)


def _may_be_training(dropout: Layer) -> bool:
    return any(dropout.inputs[2:])


def is_identity(graph: Graph, layer: Layer) -> bool:
    if len(layer.writes) != 1 or not layer.inputs or layer.outputs[0] != layer.writes[0]:
        return False
    source, result = graph.tensors.get(layer.inputs[0]), graph.tensors[layer.outputs[0]]
    match layer.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not _may_be_training(layer)
        case "Cast":
            return source is not None and source.can_cross and source.dtype == result.dtype
        case "Expand" if source is not None and source.shape is not None:
            target = plain_integers(graph, layer.inputs[1])
            if target is not None and len(target) <= len(source.shape):
                return all(
                    size in (1, own) for size, own in zip(target[::-1], source.shape[::-1], strict=False)
                )
    return False


def extension_shape(layer: Layer, inputs: Sequence[Shape]) -> Shape | None:
    """The first output's, for those of onnxruntime's own operators that change the size of their data."""
    options = layer.attributes
    match layer.op_type.removeprefix("com.microsoft:"):
        case "MatMulNBits" | "MatMulBnb4":
            return (*inputs[0][:-1], options["N"])
        case "GatherBlockQuantized" if not options.get("gather_axis"):
            return (*inputs[1], *inputs[0][1:])
        case "GroupQueryAttention" if not layer.inputs[1]:  # the keys and values are packed with the query
            heads = options["num_heads"]
            return (*inputs[0][:-1], inputs[0][-1] * heads // (heads + 2 * options["kv_num_heads"]))
        case "GroupQueryAttention" | "MultiHeadAttention" | "RotaryEmbedding":
            return inputs[0]
    return None


def multiplies(layer: Layer, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    if layer.op_type in _CONVOLUTIONS:
        positions = inputs[0] if layer.op_type == "ConvTranspose" else outputs[0]
        return math.prod(positions) * math.prod(inputs[_CONVOLUTIONS[layer.op_type]][1:])
    if layer.op_type in _RECURRENT:
        return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    depth = inputs[0][:1] if layer.attributes.get("transA") else inputs[0][-1:]
    return math.prod(outputs[0]) * math.prod(depth)
