"""What dinfer knows about TFLite's operators."""

import math
import re
from collections.abc import Mapping, Sequence

from dinfer.ir.dialects.dialect import Trait
from dinfer.ir.dialects.tflite.tensors import decode, stored_shape
from dinfer.ir.graph import Graph, Layer, Shape

CUSTOM = "CUSTOM:"
"""How a custom operator's `op_type` begins."""
BODY_OPTION = re.compile(r"subgraph(_index|_indices)?$")
SCALE_TENSOR_FIELDS = ("scales", "zero_points")

VARIABLE_OPS = {"ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE"}
_RESOURCE_OPS = VARIABLE_OPS | {
    "CALL_ONCE",
    "HASHTABLE",
    "HASHTABLE_FIND",
    "HASHTABLE_IMPORT",
    "HASHTABLE_SIZE",
}
_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "STABLEHLO_RNG_BIT_GENERATOR"}
_RECURRENT = {"LSTM", "RNN", "SVDF"} | {
    f"{direction}DIRECTIONAL_SEQUENCE_{cell}" for direction in ("UNI", "BI") for cell in ("LSTM", "RNN")
}
_PRODUCTS = {"BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}

_TRAITS = {
    "QUANTIZE": Trait.QUANTIZE,
    "DEQUANTIZE": Trait.DEQUANTIZE,
    "DENSIFY": Trait.DEQUANTIZE,  # like it, this unpacks a weight that engines want to see packed
    **dict.fromkeys(("RELU", "RELU6"), Trait.ACTIVATION),
    **dict.fromkeys(_RECURRENT | _PRODUCTS, Trait.HEAVY),
}


def traits(graph: Graph, layer: Layer) -> Trait:
    found = _TRAITS.get(layer.op_type, Trait.NONE)
    for inner in layer.walk():
        if inner.op_type in _RANDOM or inner.op_type.startswith(CUSTOM):
            found |= Trait.RANDOM
        if inner.op_type in _RESOURCE_OPS:
            found |= Trait.HIDDEN_STATE
    return found


def keeps_state(graph: Graph) -> bool:
    return bool(graph.state) or changes_hidden_state(graph)


def changes_hidden_state(graph: Graph) -> bool:
    """Whether a run leaves something in the interpreter that the next one would see."""
    return any(
        layer.op_type == "ASSIGN_VARIABLE"
        # Only a table's first import counts, so one request's would be there for all later ones.
        or (layer.op_type == "HASHTABLE_IMPORT" and not graph.constants.keys() >= set(layer.inputs[1:]))
        or (layer.op_type != "CALL_ONCE" and any(map(changes_hidden_state, layer.bodies)))
        for layer in graph.layers
    )


def is_identity(graph: Graph, layer: Layer) -> bool:
    if layer.op_type not in ("CAST", "RESHAPE"):
        return False
    source, result = graph.tensors[layer.inputs[0]], graph.tensors[layer.outputs[0]]
    if (source.dtype, source.quantization) != (result.dtype, result.quantization):
        return False
    if layer.op_type == "CAST":
        return True
    # Only an input's shape is certain: any other in the file may be a placeholder.
    target = layer.inputs[1] if len(layer.inputs) > 1 else ""
    if source.name not in graph.inputs or target not in graph.constants or not source.static_shape:
        return False
    return tuple(decode(graph.tensors[target], graph.constants[target]).ravel()) == source.shape


def multiplies(layer: Layer, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    results = math.prod(outputs[0])
    match layer.op_type:
        case "CONV_2D" | "FULLY_CONNECTED":
            return results * math.prod(inputs[1][1:])
        case "CONV_3D" | "DEPTHWISE_CONV_2D":
            return results * math.prod(inputs[1][:-1])
        case "TRANSPOSE_CONV":
            return math.prod(inputs[2]) * math.prod(inputs[1][:-1])
        case "BATCH_MATMUL":
            return results * math.prod(inputs[0][-2:-1] if layer.attributes.get("adj_x") else inputs[0][-1:])
    return math.prod(inputs[0][:-1]) * sum(math.prod(shape) for shape in inputs[1:] if len(shape) == 2)


def typical_shapes(graph: Graph, inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
    """The shapes in the file. A free dimension takes the size given for that axis of an input."""
    sizes = {
        axis: size
        for name, shape in inputs.items()
        for axis, (dim, size) in enumerate(zip(graph.tensors[name].shape or (), shape, strict=False))
        if dim is None
    }
    shapes = {
        name: tuple(
            sizes.get(axis, size) if dim is None else size
            for axis, (dim, size) in enumerate(zip(info.shape or (), stored_shape(info), strict=True))
        )
        for name, info in graph.tensors.items()
    }
    return {**shapes, **inputs}
