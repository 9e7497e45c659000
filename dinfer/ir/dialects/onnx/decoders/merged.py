"""A merged decoder is one If, between a graph for the first step and one for the later steps."""

from dataclasses import replace

import numpy as np

from dinfer.ir.graph import Graph, Layer, Weight
from dinfer.ir.graph.names import UniqueNames

SWITCH = "use_cache_branch"


def with_past_branch(graph: Graph) -> Graph:
    """That branch takes the first step too, when it is given an empty cache."""
    if SWITCH not in graph.inputs:
        return graph
    true = np.ones((1,) * len(graph.tensors[SWITCH].shape or ()), graph.tensors[SWITCH].dtype)
    tensors = {**graph.tensors, SWITCH: replace(graph.tensors[SWITCH], shape=true.shape)}
    constants, layers = {SWITCH: Weight.of(true)}, []
    names = UniqueNames(layer.name for layer in graph.layers)
    for layer in graph.layers:
        if layer.op_type != "If" or layer.inputs != (SWITCH,):
            layers.append(layer)
            continue
        branch: Graph = layer.attributes["then_branch"]
        tensors = {**branch.tensors, **tensors}
        constants.update(branch.constants)
        own = [(place, replace(x, name=names.claim(x.name))) for place, x in enumerate(branch.layers)]
        for inner, outer in zip(branch.outputs, layer.outputs, strict=True):
            if inner != outer:  # the copy follows its source, and so stays in that one's block
                place = branch.positions[branch.producers[inner]] if inner in branch.producers else 0
                own.append((place, Layer(names.claim(outer), "onnx.Identity", (inner,), (outer,))))
        layers += (each for _, each in sorted(own, key=lambda entry: entry[0]))
    inputs = tuple(name for name in graph.inputs if name != SWITCH)
    return replace(graph, inputs=inputs, tensors=tensors).with_layers(layers, constants)
