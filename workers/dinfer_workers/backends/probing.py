"""Support decided by the engine itself: it is offered one layer of each kind."""

from collections.abc import Hashable, Mapping

from dinfer.ir.graph import Graph, Layer, TensorInfo


def kind_of(graph: Graph, layer: Layer, tensors: Mapping[str, TensorInfo]) -> Hashable:
    """Equal for layers that differ only in names, sizes and values, and so need only one to be accepted."""
    if layer.bodies:
        return layer
    operands = [tensors.get(name) for name in layer.inputs + layer.outputs]
    return (
        layer.op,
        repr(layer.attributes),
        repr(layer.details),
        tuple(name in graph.constants for name in layer.inputs),
        tuple(info and _kind_of_tensor(info) for info in operands),
    )


def _kind_of_tensor(info: TensorInfo) -> Hashable:
    per_channel = info.quantization and info.quantization.axis is not None
    return str(info.dtype), info.shape and len(info.shape), per_channel, info.details.get("type")
