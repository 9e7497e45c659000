"""Unpacks the small constants that no engine has a use for while they are packed.

A weight of a convolution or product, and any operand of a quantized group, stays behind its Dequantize:
engines pick their integer, sparse and float16 kernels by that pattern.
"""

import numpy as np

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.passes.folding.constants import evaluate_layer, results_fit
from dinfer.compiler.passes.quantized_groups import quantized_groups
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.dialects.constants import is_plain_constant
from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight

MAX_UNPACKED_BYTES = 64 << 10


def fold_dequantize(graph: Graph, evaluator: Evaluator) -> Graph:
    candidates = [layer for layer in graph.layers if _only_serves_elementwise_layers(graph, layer)]
    if not candidates:
        return graph
    # With a constant operand, a Cast to float16 would be folded, and so round where the engine's does not.
    settled = quantized_groups(graph) | get_dialect(graph.dialect).patterns.precision.float32_layers(graph)
    constants: dict[str, Weight] = {}
    for layer in candidates:
        if not any(reader.name in settled for reader in graph.consumers.get(layer.outputs[0], ())):
            operands = {name: graph.constants[name] for name in layer.reads}
            constants.update(evaluate_layer(graph, layer, operands, evaluator) or {})
    if not constants:
        return graph
    return graph.with_layers((x for x in graph.layers if constants.keys().isdisjoint(x.writes)), constants)


def _only_serves_elementwise_layers(graph: Graph, layer: Layer) -> bool:
    dialect = get_dialect(graph.dialect)
    return (
        all(is_plain_constant(graph, name) for name in layer.reads)
        and Trait.DEQUANTIZE in dialect.traits(graph, layer)
        and _may_be_unpacked(graph.tensors[layer.inputs[0]])
        and results_fit(graph, layer, MAX_UNPACKED_BYTES)
        and all(
            dialect.patterns.elementwise.is_elementwise(graph, reader)
            for reader in graph.consumers.get(layer.outputs[0], ())
        )
    )


def _may_be_unpacked(packed: TensorInfo) -> bool:
    # An int32 is the bias of an integer product, which an engine may find though it is added apart.
    if packed.dtype == np.int32:
        return False
    # Given a zero point, XNNPACK and the reference kernels differ in the last digit.
    return packed.quantization is None or not any(packed.quantization.zero_points)
