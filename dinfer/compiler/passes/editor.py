"""Applies a local rewrite to a whole graph in one sweep, in time that is linear in its layers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from dinfer.compiler.passes.effects import has_effects
from dinfer.compiler.passes.float16_layers import float16_layers
from dinfer.compiler.passes.quantized_groups import quantized_groups
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.graph import Array, Graph, Layer, Quantization, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer.ir.graph.order import post_order


def sweep(graph: Graph, rule: Callable[["Editor", Layer], None]) -> Graph:
    """Offers each layer in turn to `rule`, which sees those before it as it has rewritten them."""
    editor = Editor(graph)
    for layer in graph.layers:
        rule(editor, editor.advance(layer))
    return editor.finish()


class Editor:
    """A graph that is being rewritten. A tensor that keeps its name keeps its value."""

    def __init__(self, graph: Graph) -> None:
        self.dialect = get_dialect(graph.dialect)
        self.patterns = self.dialect.patterns
        self._original = graph
        self._tensors, self._constants = dict(graph.tensors), dict(graph.constants)
        self.graph = replace(graph, layers=(), tensors=self._tensors, constants=self._constants)
        """The tensors and constants as they now are, for a dialect's questions."""
        self._layers: dict[Layer, None] = {}
        self._producers: dict[str, Layer] = {}
        self._updated_in_place = {state.before for state in graph.state if state.before == state.after}
        self._bypassed: dict[str, str] = {}  # a removed layer's output, to what its readers get instead
        self._renamed: dict[str, str] = {}  # a tensor, to the fixed name that it takes over
        self._lineage: dict[Layer, list[Layer]] = {}  # a layer, to those that it stands for
        self._made: set[Layer] = set()
        self._changed = False

    @cached_property
    def shapes(self) -> dict[str, KnownShape]:
        return dict(self.patterns.layout.known_shapes(self._original))

    @cached_property
    def float16_layers(self) -> frozenset[str]:
        return float16_layers(self._original)

    def may_rewrite(self, layer: Layer) -> bool:
        return layer.name not in self._kept and self._updated_in_place.isdisjoint(layer.inputs)

    def producer(self, reader: Layer, name: str) -> Layer | None:
        """The layer that makes one of `reader`'s operands, if the two may be merged."""
        found = self._producers.get(name)
        if found is None or found.hint != reader.hint:
            return None
        return found if self.may_rewrite(found) and self.may_rewrite(reader) else None

    def feeder(self, reader: Layer, name: str) -> Layer | None:
        """As `producer`, where nothing else needs that operand."""
        return self.producer(reader, name) if self.is_private(reader, name) else None

    def is_private(self, reader: Layer, name: str) -> bool:
        return name not in self._fixed_names and self._uses[name] == reader.inputs.count(name)

    def new_name(self, wanted: str) -> str:
        return self._names.claim(wanted)

    def declare(self, info: TensorInfo) -> TensorInfo:
        """Adds a tensor, under a name like the one that it has."""
        info = replace(info, name=self.new_name(info.name))
        self._tensors[info.name] = info
        return info

    def store(self, name: str, value: Array, quantization: Quantization | None = None) -> str:
        name = self.declare(TensorInfo(name, value.dtype, value.shape, quantization)).name
        self._constants[name] = Weight.computed(value)
        return name

    def substitute(self, layer: Layer, *replacements: tuple[Layer, Sequence[Layer]]) -> None:
        """Puts new layers, each given with those that it comes from, in the place of the current one."""
        for new, sources in replacements:
            self._append(new)
            self._uses.update(new.inputs)
            self._lineage[new] = list(sources)
            self._made.add(new)
        self._remove(layer)

    def bypass(self, layer: Layer, sources: Sequence[str], survivor: Layer | None = None) -> bool:
        """Removes the current layer, whose results `sources` hold already, unless names forbid it."""
        pairs = list(zip(layer.writes, sources, strict=True))
        for result, source in pairs:
            can_be_renamed = source in self._producers and source not in self._fixed_names
            if source in self._updated_in_place or (result in self._fixed_names and not can_be_renamed):
                return False
        for result, source in pairs:
            self._bypassed[result] = source
            self._uses[source] += self._uses.pop(result, 0)
            if result in self._fixed_names:
                self._renamed[source] = result
                self._fixed_names.add(source)
        if survivor is not None:
            self._lineage.setdefault(survivor, []).append(layer)
        self._remove(layer)
        return True

    def advance(self, layer: Layer) -> Layer:
        """Makes the original graph's next layer the current one."""
        if not self._bypassed.keys().isdisjoint(layer.inputs):
            layer = replace(layer, inputs=tuple(self._bypassed.get(name, name) for name in layer.inputs))
        self._append(layer)
        return layer

    def finish(self) -> Graph:
        if not self._changed:
            return self._original
        for source, result in self._renamed.items():
            if source in self._original.consumers and len(self._original.consumers[source]) > 1:
                # A result's declared shape may be stale, so one that layers now read takes its source's.
                self._tensors[result] = replace(self._tensors[source], name=result)
        return self.dialect.infer(self.graph.with_layers(map(self._finished, self._layers)))

    def _finished(self, layer: Layer) -> Layer:
        if layer in self._lineage:
            layer = replace(layer, origins=self._origins(layer))
        if self._renamed.keys().isdisjoint(layer.inputs + layer.outputs):
            return layer
        inputs, outputs = (tuple(self._renamed.get(n, n) for n in ns) for ns in (layer.inputs, layer.outputs))
        return replace(layer, inputs=inputs, outputs=outputs)

    def _origins(self, layer: Layer) -> tuple[str, ...]:
        """Gathered only now: to do so at each step of a long chain of merges would take quadratic time."""
        reached = post_order([layer], lambda item: self._lineage.get(item, ()))
        sources = sorted((x for x in reached if x not in self._made), key=lambda x: self._positions[x.name])
        return tuple(dict.fromkeys(name for source in sources for name in source.origins or (source.name,)))

    def _append(self, layer: Layer) -> None:
        self._layers[layer] = None
        for name in layer.outputs:
            if name:
                self._producers[name] = layer

    def _remove(self, layer: Layer) -> None:
        """Those that fed only this layer go with it, so that the sweep can tell what is private."""
        self._changed = True
        unused = [layer]
        while unused:
            layer = unused.pop()
            del self._layers[layer]
            self._uses.subtract(layer.inputs)
            for name in layer.reads:
                source = self._producers.get(name)
                if source in self._layers and source not in unused and self._is_unused(source):
                    unused.append(source)

    def _is_unused(self, layer: Layer) -> bool:
        needed = any(self._uses[name] or name in self._fixed_names for name in layer.writes)
        return not needed and not has_effects(self._original, layer)

    @cached_property
    def _uses(self) -> Counter[str]:
        return Counter(name for layer in self._original.layers for name in layer.inputs)

    @cached_property
    def _fixed_names(self) -> set[str]:
        """Callers know results by name, and bodies what they capture."""
        return {*self._original.results, *(n for layer in self._original.layers for n in layer.captures)}

    @cached_property
    def _kept(self) -> frozenset[str]:
        return quantized_groups(self._original) | self.float16_layers

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {layer.name: place for place, layer in enumerate(self._original.layers)}

    @cached_property
    def _names(self) -> UniqueNames:
        return UniqueNames(names_in(self._original))
