"""Exports take their sizes from the shapes of the first cache and of the embedding.

That would tie every mask and position to the first stage. From the inputs, each stage can make its own.
"""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.onnx.decoders.interface import COLUMNS, NEW, ROWS, TOKENS
from dinfer.ir.graph import Dim, Graph, Layer, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer.ir.graph.order import post_order


def with_tokens_as_given(graph: Graph) -> Graph:
    """Without `input_ids.view(-1, input_ids.shape[-1])`, which only hides the sizes after it."""

    def operands(name: str, op_type: str) -> tuple[str, ...]:
        layer = graph.producers.get(name)
        return layer.inputs if layer and layer.op_type == op_type else ("",)

    def is_idle(reshape: Layer) -> bool:
        first, *others = operands(reshape.inputs[1], "Concat")
        if plain_integers(graph, first) != (-1,) or len(others) != 1:
            return False
        shape, *index = operands(operands(others[0], "Unsqueeze")[0], "Gather")
        is_of_tokens = operands(shape, "Shape") == (TOKENS,) and not graph.producers[shape].attributes
        return is_of_tokens and plain_integers(graph, index[0]) in ((1,), (-1,))

    same = {x.outputs[0] for x in graph.consumers.get(TOKENS, ()) if x.op_type == "Reshape" and is_idle(x)}
    return graph.with_layers(
        replace(layer, inputs=tuple(TOKENS if name in same else name for name in layer.inputs))
        if same.intersection(layer.inputs)
        else layer
        for layer in graph.layers
    )


def with_sizes_from_inputs(graph: Graph) -> tuple[Graph, str]:
    """With the name of the new input that has the cache's columns, which is empty if nothing needs it."""
    names, tensors = UniqueNames(names_in(graph)), dict(graph.tensors)
    constants: dict[str, Weight] = {}

    def vector(wanted: str, length: int = 1) -> str:
        name = names.claim(wanted)
        tensors[name] = TensorInfo(name, np.dtype(np.int64), (length,))
        return name

    shape = vector(f"{TOKENS}/shape", 2)
    sizes: dict[Dim, str] = {symbol: vector(symbol) for symbol in (ROWS, NEW, COLUMNS)}

    def size(dim: Dim) -> str:
        if dim not in sizes:
            sizes[dim] = vector(f"size_{dim}")
            constants[sizes[dim]] = Weight.of(np.array([dim], np.int64))
        return sizes[dim]

    layers = [Layer(shape, "onnx.Shape", (TOKENS,), (shape,))]
    layers += (Layer(size(x), "onnx.Gather", (shape, size(n)), (size(x),)) for n, x in enumerate((ROWS, NEW)))
    for layer in graph.layers:
        if layer.op_type == "Shape" and layer.inputs[0] not in graph.inputs:
            dims = graph.tensors[layer.inputs[0]].shape or ()
            dims = dims[layer.attributes.get("start") : layer.attributes.get("end")]
            if dims and all(isinstance(dim, int) or dim in sizes for dim in dims):
                layer = replace(
                    layer, op="onnx.Concat", inputs=tuple(map(size, dims)), attributes={"axis": 0}
                )
        layers.append(layer)

    producers = {name: layer for layer in layers for name in layer.writes}
    last = (producers[name] for name in graph.results if name in producers)
    live = set(post_order(last, lambda layer: [producers[n] for n in layer.reads if n in producers]))
    columns = sizes[COLUMNS] if any(sizes[COLUMNS] in layer.reads for layer in live) else ""
    graph = replace(graph, inputs=(*graph.inputs, columns) if columns else graph.inputs, tensors=tensors)
    return graph.with_layers((layer for layer in layers if layer in live), constants), columns
