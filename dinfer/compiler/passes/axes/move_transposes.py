"""Moves transposes down past elementwise layers, where they then meet.

Moving one for no gain could only part a pattern that an engine fuses.
"""

from dataclasses import replace

import numpy as np

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.constants import plain_value
from dinfer.ir.dialects.patterns import Permutation
from dinfer.ir.graph import SMALL_WEIGHT_BYTES, Array, Graph, Layer


def move_transposes(graph: Graph) -> Graph:
    worthwhile = _on_the_way_to_a_transpose(graph)
    if not worthwhile:
        return graph
    return sweep(graph, lambda editor, layer: _move(editor, layer) if layer.name in worthwhile else None)


def _on_the_way_to_a_transpose(graph: Graph) -> set[str]:
    """The elementwise layers at or after which a transpose would meet another, by name."""
    patterns = get_dialect(graph.dialect).patterns
    transposes = {layer for layer in graph.layers if patterns.layout.permutation(graph, layer) is not None}
    if len(transposes) < 2:
        return set()
    arriving: dict[Layer, int] = {}  # how many transposes can come down to each elementwise layer
    for layer in graph.layers:
        if patterns.elementwise.is_elementwise(graph, layer):
            sources = [graph.producers.get(name) for name in layer.reads if len(graph.consumers[name]) == 1]
            if count := sum(source in transposes or source in arriving for source in sources):
                arriving[layer] = count
    found: set[str] = set()
    for layer, count in reversed(arriving.items()):
        readers = graph.consumers.get(layer.outputs[0], ())
        is_private = len(readers) == 1 and layer.outputs[0] not in graph.results
        if count > 1 or (is_private and (readers[0] in transposes or readers[0].name in found)):
            found.add(layer.name)
    return found


def _move(editor: Editor, layer: Layer) -> None:
    layout, result = editor.patterns.layout, editor.graph.tensors[layer.outputs[0]]
    transposes = {
        name: feeder
        for name in layer.reads
        if (feeder := editor.feeder(layer, name)) and layout.permutation(editor.graph, feeder)
    }
    orders = {layout.permutation(editor.graph, transpose) for transpose in transposes.values()}
    if len(orders) != 1 or (order := orders.pop()) is None:
        return
    # After a layer that widens or broadcasts, the transpose would have more to move.
    operands = (editor.graph.tensors[name] for name in transposes)
    if not any((x.dtype, x.static_shape) == (result.dtype, result.static_shape) for x in operands):
        return
    inverse = tuple(np.argsort(order).tolist())
    others = [name for name in layer.reads if name not in transposes and not _is_single(editor, name, order)]
    values = {name: _turned_back(editor, layer, name, inverse) for name in others}
    unturned = layout.permuted(result, inverse)
    if unturned is None or any(value is None for value in values.values()):
        return

    sources = {name: transpose.inputs[0] for name, transpose in transposes.items()}
    for name, value in values.items():
        assert value is not None
        sources[name] = editor.store(f"{name}/transposed", value, editor.graph.tensors[name].quantization)
    middle = editor.declare(replace(unturned, name=f"{result.name}/untransposed")).name
    moved = replace(layer, inputs=tuple(sources.get(name, name) for name in layer.inputs), outputs=(middle,))
    first = next(iter(transposes.values()))
    last = replace(first, inputs=(middle, *first.inputs[1:]), outputs=layer.outputs)
    editor.substitute(layer, (moved, [layer]), (last, list(transposes.values())))


def _is_single(editor: Editor, name: str, order: Permutation) -> bool:
    """One value reads the same in any layout."""
    shape = editor.shapes.get(name)
    return shape is not None and len(shape) <= len(order) and all(size == 1 for size in shape)


def _turned_back(editor: Editor, layer: Layer, name: str, inverse: Permutation) -> Array | None:
    """A constant operand in the layout from before the transpose, unless a large one would be there twice."""
    value, quantization = plain_value(editor.graph, name), editor.graph.tensors[name].quantization
    if value is None or value.ndim > len(inverse) or (quantization and quantization.axis is not None):
        return None
    if value.nbytes > SMALL_WEIGHT_BYTES and not editor.is_private(layer, name):
        return None
    return value.reshape((1,) * (len(inverse) - value.ndim) + value.shape).transpose(inverse)
