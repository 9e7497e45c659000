"""Layers that onnxruntime loads, and then gets wrong or fails on. Its backend refuses them.

A layer on which it is only less precise than the reference does not belong here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dinfer.backend import Graph, Layer, TensorInfo

_Operands: TypeAlias = Sequence[TensorInfo | None]
_Applies: TypeAlias = Callable[[Mapping[str, Any], _Operands, _Operands], object]
"""From a layer's options, inputs and outputs."""

# In each, operand 2 is the zero point of the activations.
_STATIC_PRODUCTS = {"QLinearConv", "QLinearMatMul", "com.microsoft:QGemm"}
_UNSIGNED_PRODUCTS = {"ConvInteger", "MatMulInteger"} | {
    f"com.microsoft:{name}"
    for name in "DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulIntegerToFloat QAttention".split()
}


def _shape(operands: _Operands, index: int) -> tuple[Any, ...]:
    """Empty if the operand is left out or its rank is unknown."""
    info = operands[index] if index < len(operands) else None
    return (info and info.shape) or ()


def _dilated_same(options: Mapping[str, Any], _inputs: _Operands, _outputs: _Operands) -> object:
    return options.get("auto_pad", b"").startswith(b"SAME") and max(options.get("dilations", (1,))) > 1


def _short_mask(_options: Mapping[str, Any], inputs: _Operands, _outputs: _Operands) -> object:
    """The mask's last axis against the keys' and the past keys' last but one."""
    lengths = [*_shape(inputs, 3)[-1:], *_shape(inputs, 1)[-2:-1], *_shape(inputs, 4)[-2:-1]]
    known = _shape(inputs, 3) and all(isinstance(length, int) for length in lengths)
    return known and lengths[0] < sum(lengths[1:])


def _crops_at_same_size(options: Mapping[str, Any], inputs: _Operands, outputs: _Operands) -> object:
    """A size that the file does not give may turn out to be the same."""
    before, after = _shape(inputs, 0), _shape(outputs, 0)
    pairs = zip(before[2:], after[2:], strict=False)
    differ = before and after and all(type(old) is type(new) is int and old != new for old, new in pairs)
    crops = options.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return crops and not differ


_GAPS: Sequence[tuple[str, _Applies, str]] = (
    ("AveragePool LpPool MaxPool", _dilated_same, "it leaves dilation out of SAME padding"),
    ("Conv ConvInteger QLinearConv", _dilated_same, "it fails on dilation with SAME padding"),
    ("Attention", _short_mask, "it fails on a mask that is shorter than the keys"),
    (
        "Attention",
        lambda options, _, outputs: (
            any(outputs[3:]) and options.get("is_causal") and options.get("qk_matmul_output_mode") in (1, 2)
        ),
        "it gives finite scores, not -inf, for what the causal mask hides",
    ),
    (
        "ConvInteger",
        lambda _, inputs, __: _shape(inputs, 3) not in ((), (1,)),
        "it fails on a zero point for each filter",
    ),
    (
        "MatMulInteger",
        lambda _, inputs, __: _shape(inputs, 2) not in ((), (1,)),
        "it fails on a zero point for each row",
    ),
    (
        "MaxUnpool",
        lambda options, _, __: len(options["kernel_shape"]) > 3,
        "it fails on more than three spatial axes",
    ),
    (
        "Range",
        lambda _, inputs, __: any(_shape(inputs, index) for index in range(3)),
        "it fails on bounds that are not scalars, once it has folded them into constants",
    ),
    (
        "ReduceMax ReduceMin",
        lambda _, inputs, __: inputs[0] and inputs[0].dtype == np.bool_ and 0 in _shape(inputs, 0),
        "it fails on an empty tensor of booleans",
    ),
    ("Resize", _crops_at_same_size, "it does not crop an axis that keeps its size"),
)


def find_gaps(graph: Graph, tensors: Mapping[str, TensorInfo]) -> dict[str, str]:
    """The reason for each layer that has a gap in it, or in one of its bodies."""
    # A signed product rules out the option that keeps an unsigned one from saturating.
    has_unsigned = any(_may_saturate(*found) for found in _nested(graph.layers, graph, tensors))
    reasons = {}
    for outer in graph.layers:
        for layer, _, infos in _nested([outer], graph, tensors):
            for op_types, applies, reason in _GAPS:
                if layer.op_type in op_types.split() and applies(
                    layer.attributes, list(map(infos.get, layer.inputs)), list(map(infos.get, layer.outputs))
                ):
                    reasons[outer.name] = reason
            if has_unsigned and _is_signed_product(layer, infos):
                reasons[outer.name] = (
                    "it cannot run products of int8 and of uint8 activations exactly in one model"
                )
    return reasons


def has_signed_products(graph: Graph) -> bool:
    """Whether some layer multiplies int8 activations, for which there is no kernel with uint8 weights."""
    return any(
        _is_signed_product(layer, infos) for layer, _, infos in _nested(graph.layers, graph, graph.tensors)
    )


def _is_signed_product(layer: Layer, tensors: Mapping[str, TensorInfo]) -> bool:
    zero = tensors.get(layer.inputs[2]) if layer.op_type in _STATIC_PRODUCTS and layer.inputs[2:] else None
    return zero is not None and zero.dtype == np.int8


def _may_saturate(layer: Layer, graph: Graph, tensors: Mapping[str, TensorInfo]) -> bool:
    if layer.op_type == "DequantizeLinear":  # of weights, which onnxruntime fuses into an unsigned product
        return layer.inputs[0] in graph.constants and len(tensors[layer.inputs[0]].shape or ()) > 1
    is_static = layer.op_type in _STATIC_PRODUCTS
    return not _is_signed_product(layer, tensors) if is_static else layer.op_type in _UNSIGNED_PRODUCTS


def _nested(
    layers: Sequence[Layer], graph: Graph, tensors: Mapping[str, TensorInfo]
) -> Iterator[tuple[Layer, Graph, Mapping[str, TensorInfo]]]:
    """The layers and those in their bodies, each with its graph and the tensors that it can see."""
    for layer in layers:
        yield layer, graph, tensors
        for body in layer.bodies:
            yield from _nested(body.layers, body, {**tensors, **body.tensors})
