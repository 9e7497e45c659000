"""Which float16 layers run in float32, and the graph that says so outright.

onnxruntime has few float16 kernels for the CPU. It runs the other layers in float32 and does not round
between them, so a float16 model may rely on values far outside float16's range. The rules here are its own.
Where they depend on what its optimizer removes first, a value is taken to stay in float32.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.onnx import facts, opsets
from dinfer.ir.dialects.onnx.bodies import with_rewritten_bodies
from dinfer.ir.dialects.onnx.writer import split_op
from dinfer.ir.dialects.patterns import IN_FLOAT32
from dinfer.ir.graph import Graph, Layer, TensorInfo
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer.ir.graph.order import post_order

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)

_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze"}
_CASTS = {"Cast", "CastLike"}
# For each operator with a float16 kernel, the operator set from which it has one.
KERNELS = {
    op_type: since
    for since, op_types in {
        1: "Attention Compress Concat DequantizeLinear Dropout Expand Flatten Gather GatherElements GatherND "
        "Identity IsInf IsNaN LayerNormalization Mod QuantizeLinear Reshape ReverseSequence RMSNormalization "
        "RotaryEmbedding Round Scatter ScatterElements ScatterND Shape Shrink Sign Slice Split Squeeze "
        "SimplifiedLayerNormalization TensorScatter Transpose Unsqueeze",
        12: "Clip Max Min",
        28: "Celu",
    }.items()
    for op_type in op_types.split()
} | {
    f"com.microsoft:{name}": 1
    for name in "GatherBlockQuantized GroupQueryAttention MatMulNBits QMoE RotaryEmbedding "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization SparseAttention".split()
}


def float32_layers(graph: Graph) -> frozenset[str]:
    if IN_FLOAT32 in graph.details:
        return frozenset(graph.details[IN_FLOAT32])
    return _Choice(graph).names if _has_halves(graph.tensors) else frozenset()


def _is_half(info: TensorInfo) -> bool:
    return info.dtype is not None and info.dtype == _HALF


def _has_halves(tensors: Mapping[str, TensorInfo]) -> bool:
    return any(map(_is_half, tensors.values()))


def _is_bound_to_its_types(graph: Graph, layer: Layer) -> bool:
    """Other operands alone would not make it a float32 layer, or nothing is known of it."""
    return (
        bool(layer.bodies)
        or layer.op_type in ("BitCast", *_CASTS)
        or split_op(layer)[0] not in ("", "com.microsoft")
        or not {"dtype", "output_dtype"}.isdisjoint(layer.attributes)
        or any(graph.tensors[name].dtype is None for name in layer.reads + layer.writes)
    )


class _Choice:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = set(graph.constants)  # and what the engine folds into constants
        self._unrounded: set[str] = set()  # what the chosen layers write
        # What the engine removes before it chooses kernels. Transposes go if it can make them meet, but it
        # leaves alone one that does not state its permutation.
        transposes = [x for x in graph.layers if x.op_type == "Transpose" and "perm" in x.attributes]
        self._removed = {layer for layer in graph.layers if self._changes_nothing(layer)}
        self._removed.update(transposes if len(transposes) > 1 else ())
        # It optimizes once more after it has widened a float16 constant, which it does for a sole reader.
        halves = self._halves(graph.constants)
        self._merges_twice = any(
            sum(reader.inputs.count(name) for reader in graph.consumers.get(name, ())) == 1 for name in halves
        )
        chosen = []
        for layer in graph.layers:
            if self._is_folded(layer):
                self._constants.update(layer.writes)
            elif self._runs_in_float32(layer):
                chosen.append(layer)
                self._unrounded.update(layer.writes)
        computes = any(layer not in self._removed and layer.op_type not in _CASTS for layer in chosen)
        self.names = frozenset(layer.name for layer in chosen if computes)

    def _halves(self, names: Collection[str]) -> list[str]:
        return [name for name in names if _is_half(self._graph.tensors[name])]

    def _changes_nothing(self, layer: Layer) -> bool:
        graph = self._graph
        if not any(layer.inputs[:1]) or not self._halves(layer.inputs[:1]):
            return False
        match layer.op_type:
            case "Shape" | "Size":
                return graph.tensors[layer.inputs[0]].static_shape is not None
            case "CastLike":
                return bool(self._halves(layer.writes))
            case "Slice" if len(layer.inputs) in (3, 4):
                starts, ends = (plain_integers(graph, name) or () for name in layer.inputs[1:3])
                return set(starts) == {0} and set(ends) == {np.iinfo(np.int64).max}
        return facts.is_identity(graph, layer) and layer.outputs[0] not in graph.results

    def _source(self, name: str) -> Layer | None:
        layer = self._graph.producers.get(name)
        while layer in self._removed:
            layer = self._graph.producers.get(layer.inputs[0])
        return None if name in self._constants else layer

    def _readers(self, name: str) -> list[Layer]:
        def further(reader: Layer) -> Sequence[Layer]:
            passes_on = reader in self._removed and reader.op_type not in facts.SHAPE_READERS
            return self._graph.consumers.get(reader.outputs[0], ()) if passes_on else ()

        return [x for x in post_order(self._graph.consumers.get(name, ()), further) if x not in self._removed]

    def _is_folded(self, layer: Layer) -> bool:
        is_constant = layer.op_type != "DequantizeLinear" and self._constants.issuperset(layer.reads)
        return is_constant and self._has_kernel(layer)

    def _is_inlined(self, layer: Layer) -> bool:
        is_decided = layer.op_type == "If" and layer.inputs[0] in self._constants
        return is_decided and bool(self._halves(layer.reads + layer.writes))

    def _has_kernel(self, layer: Layer) -> bool:
        if self._is_inlined(layer):
            return False
        since = KERNELS.get(layer.op_type)
        if since is not None and opsets.version(self._graph) >= since:
            return True
        return _is_bound_to_its_types(self._graph, layer) or not self._halves(layer.reads)

    def _runs_in_float32(self, layer: Layer) -> bool:
        if not self._halves(layer.reads + layer.writes):
            return False
        if layer in self._removed:
            return layer.inputs[0] in self._unrounded
        if layer.op_type in _CASTS:
            return self._skips_rounding(layer)
        return not self._has_kernel(layer) or self._is_isolated(layer)

    def _skips_rounding(self, cast: Layer) -> bool:
        """The engine merges a Cast of the model's with one of its own, but never two of the model's."""
        graph, operand, result = self._graph, cast.inputs[0], cast.outputs[0]
        if self._rounds_as_a_result(cast):
            return False
        if not self._halves([operand]):
            if self._undoes_a_merged_cast(cast):
                return True
            casts = (x for x in self._readers(result) if x.op_type in _CASTS and not self._is_undone(x))
            return not any(graph.tensors[x.outputs[0]].dtype in (np.float32, np.float64) for x in casts)
        source = self._source(operand)
        if operand not in self._unrounded or source is None:
            return False
        if source.op_type in _CASTS and not (self._undoes_a_merged_cast(source) or self._is_undone(cast)):
            return False
        if self._halves([result]) or (graph.tensors[result].dtype == _SINGLE and result not in graph.results):
            return True
        # Any other stays, and is merged only if nothing else needs the rounded value.
        others = (reader for name in source.writes for reader in self._readers(name))
        return graph.results.isdisjoint(source.writes) and all(
            x.op_type in _CASTS or not self._has_kernel(x) or self._is_isolated(x) for x in others
        )

    def _rounds_as_a_result(self, cast: Layer) -> bool:
        """A Cast that gives a float16 result stays. If it has been merged once, its readers stay with it."""
        graph, result = self._graph, cast.outputs[0]
        if result not in graph.results or not self._halves([result]) or self._merges_twice:
            return False
        if self._halves(cast.inputs[:1]):
            return True
        first = self._source(cast.inputs[0])
        if first is None or not self._undoes_a_merged_cast(cast):
            return False
        return sum(reader.op_type in _CASTS for reader in self._readers(first.inputs[0])) == 1

    def _is_undone(self, cast: Layer) -> bool:
        """It goes with the Casts back to float16 that follow it, and a second pass merges what then meets."""
        readers = self._readers(cast.outputs[0])
        is_undone = all(x.op_type in _CASTS and self._halves(x.writes) for x in readers)
        return self._merges_twice and is_undone and cast.outputs[0] not in self._graph.results

    def _undoes_a_merged_cast(self, cast: Layer) -> bool:
        source = self._source(cast.inputs[0])
        return source is not None and source.op_type in _CASTS and cast.inputs[0] in self._unrounded

    def _is_isolated(self, layer: Layer) -> bool:
        """A layer that has a float16 kernel goes without it if none of its neighbours has one."""
        graph, results = self._graph, self._halves(layer.writes)
        if _is_bound_to_its_types(graph, layer) or not results or not graph.results.isdisjoint(layer.writes):
            return False
        sources = {name: source for name in layer.reads if (source := self._source(name))}
        # Rows of a table are the same in either type, and the table may be large.
        if not sources or (layer.op_type.startswith("Gather") and not self._halves(sources)):
            return False
        # Of any number of operands or results, the engine looks only at the first.
        operands = layer.inputs[:1] if layer.op_type in ("Concat", "Max", "Min") else layer.reads
        pairs = [(sources[name], layer) for name in self._halves(operands) if name in sources]
        pairs += ((layer, reader) for reader in self._readers(results[0]))
        return not any(all(map(self._has_kernel, pair)) and not self._are_merged(*pair) for pair in pairs)

    def _are_merged(self, first: Layer, second: Layer) -> bool:
        """A Reshape takes in the squeezes and reshapes that follow it, if their shape is fixed."""
        start: Layer | None = first
        while start is not None and start.op_type in ("Squeeze", "Unsqueeze"):
            start = self._source(start.inputs[0])
        if start is None or start.op_type != "Reshape" or second.op_type not in _RESHAPES:
            return False
        return self._graph.tensors[second.outputs[0]].static_shape is not None


def widened(graph: Graph) -> Graph:
    """The graph, and its bodies, with each of `float32_layers` made a float32 layer.

    Every tensor that is left keeps its type, so whatever reads a float16 one gets it rounded.
    """
    if not float32_layers(graph) and not any(layer.bodies for layer in graph.layers):
        return graph
    return _widened(graph, UniqueNames(names_in(graph)))


def _widened(graph: Graph, names: UniqueNames, outer: Mapping[str, str] | None = None) -> Graph:
    """`outer` is for an inlined branch, which reads and gives float32: the singles of what it captures."""
    chosen, tensors, singles = float32_layers(graph), dict(graph.tensors), dict(outer or {})
    if outer is not None:
        chosen |= {x.name for x in graph.layers if x.op_type == "If" or not _is_bound_to_its_types(graph, x)}
        tensors |= {new: replace(tensors[name], name=new, dtype=_SINGLE) for name, new in outer.items()}
    unchanged = (layer for layer in graph.layers if layer.name not in chosen or layer.bodies)
    rounded = graph.results.union(*(layer.reads for layer in unchanged))

    def is_half(name: str) -> bool:
        return bool(name) and _is_half(tensors[name])

    def single(name: str) -> str:
        singles[name] = names.claim(f"{name}/fp32")
        tensors[singles[name]] = replace(tensors[name], name=singles[name], dtype=_SINGLE)
        return singles[name]

    def cast(source: str, result: str, to: int) -> Layer:
        return Layer(names.claim(f"{result}/conversion"), "onnx.Cast", (source,), (result,), {"to": to})

    def to_singles(wanted: Sequence[str]) -> Iterator[Layer]:
        for name in wanted:
            if is_half(name) and name not in singles:
                yield cast(name, single(name), TensorProto.FLOAT)

    def rewritten(layer: Layer) -> Iterator[Layer]:
        if layer.name not in chosen:
            yield _with_widened_bodies(graph, layer, names, None)
            return
        yield from to_singles(layer.reads)
        inputs = tuple(singles.get(name, name) for name in layer.inputs)
        outputs = tuple(single(name) if is_half(name) else name for name in layer.outputs)
        attributes = _with_widened_bodies(graph, layer, names, singles).attributes
        to = {"to": TensorProto.FLOAT} if attributes.get("to") == TensorProto.FLOAT16 else {}
        captures = (*layer.captures, *(singles[name] for name in layer.captures if name in singles))
        yield replace(
            layer, inputs=inputs, outputs=outputs, captures=captures, attributes={**attributes, **to}
        )
        for name in layer.writes:
            if is_half(name) and name in rounded:
                yield cast(singles[name], name, TensorProto.FLOAT16)

    layers, outputs = [new for layer in graph.layers for new in rewritten(layer)], graph.outputs
    if outer is not None:
        layers += to_singles(outputs)
        outputs = tuple(singles.get(name, name) for name in outputs)
    details = {**graph.details, IN_FLOAT32: ()}
    return replace(graph, layers=tuple(layers), outputs=outputs, tensors=tensors, details=details)


def _with_widened_bodies(
    graph: Graph, layer: Layer, names: UniqueNames, singles: Mapping[str, str] | None
) -> Layer:
    """A body sees the names around it, so its new ones come from the same `names`."""

    def applies(body: Graph) -> bool:
        inside = (inner for outer in body.layers for inner in outer.walk())
        casts = (x.attributes.get("to") == TensorProto.FLOAT16 for x in inside)
        return singles is not None or _has_halves(body.tensors) or any(casts)

    def widen(body: Graph) -> Graph:
        outer = None if singles is None else {name: singles[name] for name in body.inputs if name in singles}
        return _widened(body, names, outer)

    details = {key: value for key, value in graph.details.items() if key != IN_FLOAT32}
    return with_rewritten_bodies(graph, layer, applies, widen, details)
