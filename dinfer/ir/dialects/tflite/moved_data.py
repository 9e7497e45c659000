"""Whether a TFLite layer that moves data does nothing else to it."""

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.graph import Graph, Layer


def keeps_values(graph: Graph, layer: Layer) -> bool:
    """Whether a number means the same in the result as in the first operand, wherever it lands.

    Kernels that move data copy bytes, so a file can rescale by giving the result other quantization.
    """
    source, result = graph.tensors[layer.inputs[0]], graph.tensors[layer.outputs[0]]
    per_channel = source.quantization is not None and source.quantization.axis is not None
    return (source.dtype, source.quantization) == (result.dtype, result.quantization) and not per_channel


def second_operand(graph: Graph, layer: Layer) -> tuple[int, ...] | None:
    """The constant integers that tell a layer how to move its data, if it does nothing else to it."""
    if len(layer.inputs) < 2 or not keeps_values(graph, layer):
        return None
    return plain_integers(graph, layer.inputs[1])
