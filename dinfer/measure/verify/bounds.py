"""How far two correct backends can be apart, on one layer and on a whole model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dinfer.errors import UsageError
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Quantization, TensorInfo
from dinfer.measure.verify.difference import DYNAMICALLY_QUANTIZED, USUAL, Difference, Tolerance

_PILED_UP = 10  # a float model's outputs may be this many times as far apart as one layer's
_IN_STORED_UNITS = Quantization((1.0,), (0,))


@dataclass(frozen=True)
class Bounds:
    """What the user asked for. None leaves it to the kind of layer or model."""

    share_of_peak: float | None = None
    steps: int = 1
    output_share_of_peak: float | None = None

    def __post_init__(self) -> None:
        for value in (self.share_of_peak, self.steps, self.output_share_of_peak):
            if value is not None and not 0 <= value < float("inf"):
                raise UsageError(f"A tolerance is a finite number of 0 or more, not {value}.")

    def for_layer(self, graph: Graph) -> Tolerance:
        if self.share_of_peak is not None:
            return _of_share(self.share_of_peak, self.steps)
        return replace(DYNAMICALLY_QUANTIZED if _has_integer_weights(graph) else USUAL, steps=self.steps)

    def for_output(self, graph: Graph, found: Difference, layers_identical: bool) -> Tolerance | None:
        """None where there is no honest bound: after a rounding to integers, a small error can grow freely.

        If no layer differed at all, though, there was no error to grow.
        """
        if self.output_share_of_peak is not None:
            return _of_share(self.output_share_of_peak, None)
        is_plain = found.mismatch or not found.differing or layers_identical
        is_smooth = found.epsilon and not _rounds_to_integers(graph)
        return self._piled_up(found) if is_plain or is_smooth else None

    def for_cut(self, found: Difference) -> Tolerance:
        """For the same backends, cut and uncut. A cut can break a fusion, which changes float rounding."""
        if self.output_share_of_peak is not None:
            return _of_share(self.output_share_of_peak, None)
        return self._piled_up(found)

    def _piled_up(self, found: Difference) -> Tolerance:
        return _of_share(_PILED_UP * Tolerance(self.share_of_peak).share_for(found), self.steps)


def result_info(graph: Graph, name: str) -> TensorInfo:
    """In ONNX, a scale is a float operand and not part of the tensor, whose errors are still in steps."""
    info, layer = graph.tensors[name], graph.producers.get(name)
    if layer is None or info.quantization is not None or not _is_narrow(info):
        return info
    has_scale = any(_is_float(graph.tensors[operand]) for operand in layer.inputs[1:] if operand)
    finds_scale = Trait.OPENS_INTEGER_GROUP in get_dialect(graph.dialect).traits(graph, layer)
    return replace(info, quantization=_IN_STORED_UNITS) if has_scale or finds_scale else info


def _of_share(share: float, steps: int | None) -> Tolerance:
    return Tolerance(share, USUAL.floor if share else 0.0, steps)


def _rounds_to_integers(graph: Graph) -> bool:
    quantized = (result_info(each, name).quantization for each in _graphs(graph) for name in each.producers)
    return any(quantized) or _has_integer_weights(graph)


def _has_integer_weights(graph: Graph) -> bool:
    """Whether a product may take 8-bit weights and float activations, which an engine may then quantize."""
    for each in _graphs(graph):
        for layer, traits in zip(each.layers, _traits(each), strict=True):
            if Trait.HEAVY not in traits or not _is_float(each.tensors[layer.writes[0]]):
                continue
            unpackers = (each.producers[name] for name in layer.reads if name in each.producers)
            operands = [*layer.reads, *(unpacker.reads[0] for unpacker in unpackers if unpacker.reads)]
            if any(name in each.constants and _is_narrow(each.tensors[name]) for name in operands):
                return True
    return False


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for layer in graph.layers:
        for body in layer.bodies:
            yield from _graphs(body)


def _traits(graph: Graph) -> list[Trait]:
    return [get_dialect(graph.dialect).traits(graph, layer) for layer in graph.layers]


def _is_float(info: TensorInfo) -> bool:
    return info.dtype is not None and info.dtype.kind == "f"


def _is_narrow(info: TensorInfo) -> bool:
    """An integer of up to 16 bits. NumPy's kinds do not cover those of 4."""
    return info.dtype is not None and "int" in info.dtype.name and info.dtype.itemsize <= 2
