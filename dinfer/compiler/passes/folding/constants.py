"""Replaces layers whose results never change by those results, where that does not enlarge the model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.passes.extremes import computes_with_extremes
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import STRING, Graph, Layer, Weight

# About what the removed layer itself takes in a file. It is enough for a shape.
ALLOWED_GROWTH_BYTES = 64
# A larger result would be held in memory, while the weights that it comes from are only mapped.
MAX_RESULT_BYTES = 16 << 20

# A weight stays behind its Dequantize: engines pick their integer and fp16 kernels by that pattern.
_NEVER_FOLDED = Trait.RANDOM | Trait.HIDDEN_STATE | Trait.DEQUANTIZE


def fold_constants(graph: Graph, evaluator: Evaluator) -> Graph:
    dialect = get_dialect(graph.dialect)
    constants = dict(graph.constants)
    readers = {name: len(layers) for name, layers in graph.consumers.items()}
    # A constant has its tensor's type, which would round what the engine holds in float32.
    in_float32 = dialect.patterns.precision.float32_layers(graph)
    kept = []
    for layer in graph.layers:
        traits = dialect.traits(graph, layer)
        operands = _operands(graph, layer, constants, traits)
        results = None
        if operands is not None and (layer.name not in in_float32 or Trait.SHAPE_OF in traits):
            last_used = [
                n for n in layer.reads if n in constants and readers[n] == 1 and n not in graph.results
            ]
            budget = sum(constants[name].length for name in last_used) + ALLOWED_GROWTH_BYTES
            if results_fit(graph, layer, min(budget, MAX_RESULT_BYTES)):
                results = evaluate_layer(graph, layer, operands, evaluator)
        if results is None or _depends_on_the_engine(graph, layer, {**(operands or {}), **results}, traits):
            kept.append(layer)
            continue
        constants.update(results)
        for name in layer.reads:
            readers[name] -= 1
    return graph if len(kept) == len(graph.layers) else dialect.infer(graph.with_layers(kept, constants))


def _operands(
    graph: Graph, layer: Layer, constants: Mapping[str, Weight], traits: Trait
) -> dict[str, Weight] | None:
    """What the layer reads, if that is the same for every request."""
    if traits & _NEVER_FOLDED or layer.bodies:  # a loop might never end
        return None
    if all(name in constants for name in layer.reads):
        return {name: constants[name] for name in layer.reads}
    if Trait.SHAPE_OF in traits and (size := graph.tensors[layer.inputs[0]].static_bytes) is not None:
        # A weight with no source reads as zeros, and takes no memory until it is touched.
        return {layer.inputs[0]: Weight(None, 0, size)} if size <= MAX_RESULT_BYTES else None
    return None


def _depends_on_the_engine(graph: Graph, layer: Layer, weights: Mapping[str, Weight], traits: Trait) -> bool:
    dialect = get_dialect(graph.dialect)
    layout = dialect.patterns.layout
    if Trait.SHAPE_OF in traits or layout.is_reshape(graph, layer) or layout.permutation(graph, layer):
        return False
    operands, results = (
        [dialect.decode(graph.tensors[name], weights[name]) for name in names]
        for names in (layer.reads, layer.writes)
    )
    on_integers = all(operand.dtype.kind in "biu" for operand in operands)
    if on_integers and dialect.patterns.elementwise.is_elementwise(graph, layer):
        return False  # these wrap everywhere, and the end of a slice is often the largest integer
    return computes_with_extremes(operands, results)


def results_fit(graph: Graph, layer: Layer, budget: int) -> bool:
    for name in layer.writes:
        info = graph.tensors[name]
        if name in graph.results or not info.can_cross or info.dtype == STRING or info.static_bytes is None:
            return False
        budget -= info.static_bytes
    return budget >= 0


def evaluate_layer(
    graph: Graph, layer: Layer, operands: dict[str, Weight], evaluator: Evaluator
) -> dict[str, Weight] | None:
    alone = replace(graph.subgraph([layer], layer.writes), inputs=(), constants=operands, state=())
    values = evaluator.evaluate(alone)
    if values is None:
        return None
    arrays = {name: np.asarray(values[name]) for name in layer.writes}
    as_declared = all(
        (a.dtype, a.shape) == (graph.tensors[n].dtype, graph.tensors[n].shape) for n, a in arrays.items()
    )
    return {name: Weight.computed(array) for name, array in arrays.items()} if as_declared else None
