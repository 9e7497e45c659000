"""Gives a whole region of layers another order of axes, where that leaves fewer transposes around it.

A region is connected layers that work in any order, such as the additions, joins and pads between two
convolutions. Unlike one transpose that moves down, this sees through branches that part and meet again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dinfer.compiler.passes.axes.merge_transposes import merge_transposes
from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.compiler.passes.float16_layers import float16_layers
from dinfer.compiler.passes.quantized_groups import quantized_groups
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.dialects.axes import Axes, HasAxes
from dinfer.ir.dialects.constants import is_plain_constant, plain_value
from dinfer.ir.dialects.patterns import Permutation
from dinfer.ir.graph import Graph, Layer
from dinfer.ir.graph.order import post_order

# Of a transpose that moves no data, against 1 for any other. It ends as a reshape.
_COST_OF_A_RESHAPE = 0.01


@dataclass(frozen=True)
class _Change:
    order: Permutation
    """A region's tensors are the transposes by this of those that it will work on."""
    transpose: Layer
    """One at its border, as a pattern for new ones."""


def change_layouts(graph: Graph) -> Graph:
    dialect = get_dialect(graph.dialect)
    if not isinstance(dialect, HasAxes):
        return graph
    if not any(dialect.patterns.layout.permutation(graph, layer) for layer in graph.layers):
        return graph
    analysis = _Analysis(graph, dialect.axes)
    changes = analysis.changes()
    if not changes:
        return graph
    return merge_transposes(sweep(graph, _Rewriter(analysis, changes, dialect.axes).rewrite))


def _inverse(order: Permutation) -> Permutation:
    return tuple(np.argsort(order).tolist())


class _Analysis:
    def __init__(self, graph: Graph, axes: Axes) -> None:
        self._graph, self._dialect = graph, get_dialect(graph.dialect)
        self._grouped = quantized_groups(graph)
        layout = self._dialect.patterns.layout
        self._shapes = layout.known_shapes(graph)
        kept = float16_layers(graph)
        self.transposes = {
            layer: order
            for layer in graph.layers
            if layer.name not in self._grouped
            and layer.name not in kept
            and (order := layout.permutation(graph, layer))
        }
        self.places = {
            layer: places
            for layer in graph.layers
            if layer.name not in kept
            and (places := self._data_places(layer, axes.data_operands(graph, layer)))
        }
        """For each layer that can be in a region, the operands that would change their order."""

    def changes(self) -> dict[str, _Change]:
        """By the names of the layers."""
        found: dict[str, _Change] = {}
        claimed: set[Layer] = set()  # a transpose between two regions can be saved only once
        for region in self._regions():
            border = dict(self._border(region))
            if not border or not claimed.isdisjoint(border) or len({x.hint for x in (*region, *border)}) > 1:
                continue
            order = Counter(border.values()).most_common(1)[0][0]
            if self._saving(region, order) > 0:
                claimed.update(border)
                found.update(dict.fromkeys((x.name for x in region), _Change(order, next(iter(border)))))
        return found

    def _data_places(self, layer: Layer, count: int) -> list[int]:
        shapes = {place: self._shapes.get(name) for place, name in enumerate(layer.inputs[:count]) if name}
        rank = max((len(shape or ()) for shape in shapes.values()), default=0)
        places = []
        for place, shape in shapes.items():
            if shape is not None and len(shape) < rank and all(size == 1 for size in shape):
                continue  # one value reads the same in any order
            if shape is None or (
                len(shape) < rank and not is_plain_constant(self._graph, layer.inputs[place])
            ):
                return []
            places.append(place)
        return places if rank > 1 else []

    def _data(self, layer: Layer) -> list[str]:
        return [layer.inputs[place] for place in self.places.get(layer, ())]

    def _regions(self) -> Iterator[list[Layer]]:
        graph, seen = self._graph, set[Layer]()
        unvisited = set(graph.tensors) - graph.constants.keys()

        def neighbours(layer: Layer) -> Iterator[Layer]:
            for name in (*self._data(layer), *layer.writes):
                if name in unvisited:
                    unvisited.remove(name)
                    yield from (x for x in graph.consumers.get(name, ()) if name in self._data(x))
                    if graph.producers.get(name) in self.places:
                        yield graph.producers[name]

        for layer in self.places:
            if region := post_order([layer], lambda item: list(neighbours(item)), seen):
                yield region

    def _border(self, region: Sequence[Layer]) -> Iterator[tuple[Layer, Permutation]]:
        """The transposes that lead in or out, each with the order that would cancel it."""
        for layer in region:
            for source in map(self._graph.producers.get, self._data(layer)):
                if source in self.transposes:
                    yield source, self.transposes[source]
            for reader in (x for name in layer.writes for x in self._graph.consumers.get(name, ())):
                if reader in self.transposes:
                    yield reader, _inverse(self.transposes[reader])

    def _saving(self, region: Sequence[Layer], order: Permutation) -> float:
        graph, members, back = self._graph, set(region), _inverse(order)
        made = dict.fromkeys(name for layer in region for name in layer.writes)
        taken = dict.fromkeys(name for layer in region for name in self._data(layer) if name not in made)
        saving = 0.0
        for name in (*taken, *made):
            others = [
                x for x in graph.consumers.get(name, ()) if x not in members or name not in self._data(x)
            ]
            is_shared = bool(others) or name in graph.results
            if is_plain_constant(graph, name):
                if is_shared and not graph.constants[name].is_small:  # it would be there twice
                    return 0
                continue
            cost = self._cost(name, back)
            if name in made:
                cancelled = [x for x in others if self.transposes.get(x) == back]
                needs_one = name in graph.results or len(cancelled) < len(others)
                saving += cost * bool(cancelled)
            else:
                needs_one = name not in graph.producers or self.transposes.get(graph.producers[name]) != order
                saving += cost * (not needs_one and not is_shared)
            if needs_one and self._is_inside_a_group(name):
                return 0
            saving -= cost * needs_one
        return round(saving, 6)

    def _cost(self, name: str, order: Permutation) -> float:
        shape = self._shapes.get(name) or (None,) * len(order)
        long_axes = [axis for axis in order if shape[axis] != 1]
        return _COST_OF_A_RESHAPE if long_axes == sorted(long_axes) else 1

    def _is_inside_a_group(self, name: str) -> bool:
        """A transpose there would keep an engine from fusing it."""
        source = self._graph.producers.get(name)
        if source is None:
            return False
        opens = Trait.DEQUANTIZE in self._dialect.traits(self._graph, source)
        readers = self._graph.consumers.get(name, ()) if opens else [source]
        return any(layer.name in self._grouped for layer in readers)


class _Rewriter:
    """Puts transposes around each layer of a region. Those inside it are dropped as the next layer comes."""

    def __init__(self, analysis: _Analysis, changes: Mapping[str, _Change], axes: Axes) -> None:
        self._changes, self._axes = changes, axes
        self._places = {layer.name: places for layer, places in analysis.places.items()}
        self._sources = {(x.outputs[0], order): x.inputs[0] for x, order in analysis.transposes.items()}
        """For a tensor and an order, the tensor whose transpose by that order it is."""

    def rewrite(self, editor: Editor, layer: Layer) -> None:
        if (change := self._changes.get(layer.name)) is None:
            return
        order, layout = change.order, editor.patterns.layout
        changed = self._axes.before_transpose(editor.graph, layer, order, editor.store)
        inputs = list(changed.inputs)

        def declare(name: str) -> str:
            info = layout.permuted(editor.graph.tensors[name], _inverse(order))
            assert info is not None
            self._sources[name, order] = editor.declare(replace(info, name=f"{name}/transposed")).name
            return self._sources[name, order]

        def transpose(source: str, result: str, by: Permutation) -> Layer:
            new = replace(
                change.transpose, name=editor.new_name(f"{layer.name}/transpose"), outputs=(result,)
            )
            return layout.with_permutation(new, source, by, editor.store)

        before = []
        for place in self._places[layer.name]:
            name = inputs[place]
            if (name, order) not in self._sources:
                if (value := plain_value(editor.graph, name)) is None:
                    before.append(transpose(name, declare(name), _inverse(order)))
                else:
                    whole = value.reshape((1,) * (len(order) - value.ndim) + value.shape)
                    self._sources[name, order] = editor.store(
                        f"{name}/transposed", whole.transpose(_inverse(order))
                    )
            inputs[place] = self._sources[name, order]
        outputs = tuple(name and declare(name) for name in layer.outputs)
        changed = replace(changed, inputs=tuple(inputs), outputs=outputs)
        after = [transpose(new, old, order) for new, old in zip(outputs, layer.outputs, strict=True) if old]
        editor.substitute(layer, *((new, [layer]) for new in (*before, changed, *after)))
