"""Writes any ONNX graph as a model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from dinfer.ir.dialects.onnx.tensors import write_tensor, write_type
from dinfer.ir.graph import STRING, Graph, Layer, TensorInfo, Weight

# Protobuf stops at 2 GiB. Well before that, weights go into a file of their own.
MAX_EMBEDDED_BYTES = 1 << 30
_PAGE_BYTES = 4096
_LONGEST_SIZES_BYTES = 1 << 20

Locate = Callable[[str, Weight], tuple[str, int]]
"""Gives the file name and offset at which the engine will find a large constant."""


def write(graph: Graph, path: Path) -> None:
    # An input that has an initializer may be left out, so a caller who gives no state starts fresh.
    graph = replace(graph, constants={**graph.constants, **{s.before: s.initial for s in graph.state}})
    if sum(weight.length for weight in graph.constants.values()) <= MAX_EMBEDDED_BYTES:
        path.write_bytes(to_model(graph).SerializeToString())
        return
    data_path = path.with_name(path.name + ".data")
    with data_path.open("wb") as data:

        def append(_name: str, weight: Weight) -> tuple[str, int]:
            offset = data.seek(-data.tell() % _PAGE_BYTES, 1)
            weight.write_to(data)
            return data_path.name, offset

        path.write_bytes(to_model(graph, append).SerializeToString())


def to_model(graph: Graph, locate: Locate | None = None) -> ModelProto:
    """With `locate`, large constants are external data. Without, all are embedded.

    ONNX has no state, so each piece is one more input and one more output.
    """
    opsets = graph.details["opsets"]
    model = ModelProto(
        # Before version 4, every initializer had to be an input as well.
        ir_version=max(graph.details["ir_version"], 4),
        producer_name="dinfer",
        opset_import=[helper.make_opsetid(domain, version) for domain, version in opsets.items()],
        functions=map(FunctionProto.FromString, graph.details.get("functions", ())),
    )
    _fill_graph(model.graph, graph, locate)
    return model


def split_op(layer: Layer) -> tuple[str, str]:
    """The layer's domain and operator."""
    domain, _, op_type = layer.op_type.rpartition(":")
    return domain, op_type


def to_node(layer: Layer) -> NodeProto:
    domain, op_type = split_op(layer)
    inputs = list(layer.inputs)
    # Empty names at the end mean the same as none, and some of onnxruntime's kernels crash on them.
    while inputs and not inputs[-1] and not layer.bodies:
        inputs.pop()
    node = NodeProto(name=layer.name, op_type=op_type, domain=domain, input=inputs, output=layer.outputs)
    node.attribute.extend(helper.make_attribute(key, _to_proto(v)) for key, v in layer.attributes.items())
    node.attribute.extend(map(AttributeProto.FromString, layer.details.get("attributes", ())))
    if "overload" in layer.details:
        node.overload = layer.details["overload"]
    return node


def _fill_graph(proto: GraphProto, graph: Graph, locate: Locate | None) -> GraphProto:
    proto.name = graph.name or "graph"
    proto.node.extend(map(to_node, graph.layers))
    inputs = (*graph.inputs, *(state.before for state in graph.state))
    outputs = (*graph.outputs, *(state.after for state in graph.state if state.after not in graph.outputs))
    proto.input.extend(write_type(graph.tensors[name]) for name in inputs)
    proto.output.extend(write_type(graph.tensors[name]) for name in outputs)
    initial = {state.before: graph.initial_info(state) for state in graph.state}
    for name, weight in graph.constants.items():
        info = initial.get(name) or graph.tensors[name]
        location = locate(name, weight) if locate and not _is_embedded(info, weight) else None
        proto.initializer.append(write_tensor(info, weight, location))
    return proto


def _is_embedded(info: TensorInfo, weight: Weight) -> bool:
    """Shape inference cannot read external data, and a list of sizes can be long."""
    may_be_sizes = (
        info.dtype == np.int64 and len(info.shape or ()) == 1 and weight.length <= _LONGEST_SIZES_BYTES
    )
    return weight.is_small or info.dtype == STRING or (may_be_sizes and weight.source is not None)


def _to_proto(value: Any) -> Any:
    if isinstance(value, Graph):
        return _fill_graph(GraphProto(), value, None)
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value)
    return list(map(_to_proto, value)) if isinstance(value, tuple) else value
