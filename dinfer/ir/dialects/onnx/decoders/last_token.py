"""Only a step's last token is followed by a choice, so the others need no logits."""

from dataclasses import replace

import numpy as np

from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer.ir.graph.order import post_order

# Each row of the first operand gives a row of the result, whatever the other rows are.
_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul"} | {
    f"com.microsoft:{name}" for name in ("MatMulBnb4", "MatMulIntegerToFloat", "MatMulNBits")
}
_ELEMENTWISE = {"Add", "Cast", "DequantizeLinear", "Div", "Identity", "Mul", "QuantizeLinear", "Sub", "Tanh"}


def scoring_the_last_token(graph: Graph, logits: str) -> Graph:
    """The slice goes before the vocabulary's matrix product, or as near to that as is sure to be right."""
    names, tensors, layers = UniqueNames(names_in(graph)), dict(graph.tensors), list(graph.layers)
    sliced, operand = _layers_after_the_slice(graph, logits)
    if sliced:
        source, target = operand, names.claim(f"{operand}/last_token")
        place = graph.positions[sliced[-1]]
        layers[place] = replace(
            sliced[-1], inputs=tuple(target if x == source else x for x in sliced[-1].inputs)
        )
    else:
        source, target, place = names.claim(f"{logits}/every_token"), logits, len(layers)
        layers = [_renamed(layer, logits, source) for layer in layers]
    tensors[source], tensors[target] = (replace(tensors[operand], name=name) for name in (source, target))
    for name in (target, *(layer.outputs[0] for layer in sliced)):
        tensors[name] = replace(tensors[name], shape=None)
    vocabulary = (graph.tensors[logits].shape or (None,))[-1]
    tensors[logits] = replace(tensors[logits], shape=(None, 1, vocabulary))

    bounds = {"start": -1, "end": np.iinfo(np.int64).max, "axis": 1}
    constants = {
        names.claim(f"last_token/{key}"): Weight.of(np.array([n], np.int64)) for key, n in bounds.items()
    }
    tensors.update((name, TensorInfo(name, np.dtype(np.int64), (1,))) for name in constants)
    layers.insert(place, Layer(names.claim("last_token"), "onnx.Slice", (source, *constants), (target,)))
    return replace(graph, tensors=tensors).with_layers(layers, constants)


def _layers_after_the_slice(graph: Graph, name: str) -> tuple[list[Layer], str]:
    """From the last one back, and the operand of the earliest that has a value for each token."""
    found: list[Layer] = []
    while (layer := graph.producers.get(name)) and len(graph.consumers.get(name, ())) == bool(found):
        varying = [each for each in layer.reads if not _is_alike_for_all_tokens(graph, each)]
        is_product = layer.op_type in _PRODUCTS and varying == [layer.inputs[0]]
        if len(varying) != 1 or not (is_product or layer.op_type in _ELEMENTWISE):
            break
        if (shape := graph.tensors[varying[0]].shape) is not None and len(shape) != 3:
            break
        found.append(layer)
        name = varying[0]
        if is_product:
            break
    return found, name


def _is_alike_for_all_tokens(graph: Graph, name: str) -> bool:
    """Such as a weight, a bias or a scale."""
    if (shape := graph.tensors[name].shape) is not None and len(shape) < 2:
        return True

    def sources(each: str) -> tuple[str, ...]:
        return graph.producers[each].reads if each in graph.producers else ()

    return all(each in graph.producers or each in graph.constants for each in post_order([name], sources))


def _renamed(layer: Layer, old: str, new: str) -> Layer:
    if old not in layer.inputs + layer.outputs:
        return layer
    inputs, outputs = (tuple(new if x == old else x for x in side) for side in (layer.inputs, layer.outputs))
    return replace(layer, inputs=inputs, outputs=outputs)
