"""Reads an ONNX file into a validated graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, checker, helper

from dinfer.errors import ModelError, NotFoundError, brief
from dinfer.ir.dialects.dialect import ModelFile
from dinfer.ir.dialects.onnx import opsets, tensors
from dinfer.ir.dialects.onnx.external import ExternalData
from dinfer.ir.dialects.onnx.functions import inline_functions, walk
from dinfer.ir.dialects.onnx.optionals import optional_inputs
from dinfer.ir.dialects.onnx.shapes import infer
from dinfer.ir.dialects.onnx.skeleton import parse_skeleton
from dinfer.ir.dialects.onnx.tensors import text
from dinfer.ir.dialects.onnx.writer import split_op, to_node
from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight
from dinfer.ir.graph.check import check_dataflow
from dinfer.ir.graph.names import UniqueNames
from dinfer.ir.graph.order import post_order

_SCALAR_KINDS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)
_LIST_KINDS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)


def read(file: ModelFile) -> Mapping[str, Graph]:
    model = parse_skeleton(file.content.bytes)
    if not model.HasField("graph") or not model.graph.output:
        raise ModelError("it holds no graph with outputs, so it is truncated or some other kind of file")
    if not model.opset_import:
        raise ModelError("it names no operator set, so it may be truncated")
    model = inline_functions(model)
    reader = _Reader(model, ExternalData(file))
    graph = replace(reader.graph(model.graph), details=reader.details)
    graph = replace(
        graph,
        optional_inputs=optional_inputs(model, graph.constants),
        declared_shapes={name: graph.tensors[name].shape for name in graph.outputs},
    )
    check_dataflow(graph)
    for name in graph.inputs:
        if graph.tensors[name].dtype is None and not graph.tensors[name].details:
            raise ModelError(f"the input {name!r} has no type")
    return {"": infer(graph)}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, model: ModelProto, external: ExternalData) -> None:
        self._external = external
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._checker = checker.C.CheckerContext()
        self._checker.ir_version = onnx.IR_VERSION
        self._checker.opset_imports = self._opsets
        self.details = {
            "ir_version": model.ir_version,
            "opsets": self._opsets,
            "functions": tuple(self._verbatim(function) for function in model.functions),
        }

    def graph(self, proto: GraphProto) -> Graph:
        """The file's `value_info` is dropped: a stale one would break only split runs."""
        constants = list(self._initializers(proto))
        constants += [
            tensors.read_sparse_tensor(text(item.values.name), item, self._external)
            for item in proto.sparse_initializer
        ]
        names = UniqueNames()
        layers = []
        for node in proto.node:
            if node.op_type == "Constant" and not _domain(node.domain):
                constants.append(self._constant(node))
            elif node.input or node.output:
                layers.append(self._layer(node, names.claim(text(node.name or _default_name(node)))))
        weights = {info.name: weight for info, weight in constants}
        infos = {name: TensorInfo(name) for layer in layers for name in layer.writes}
        for value in (*proto.output, *proto.input):
            infos[text(value.name)] = tensors.read_type(text(value.name), value.type)
        infos.update((info.name, info) for info, _ in constants)
        return Graph(
            dialect="onnx",
            name=text(proto.name),
            # Old exporters list every initializer as an input too. It is a constant all the same.
            inputs=tuple(name for value in proto.input if (name := text(value.name)) not in weights),
            outputs=tuple(text(value.name) for value in proto.output),
            layers=_in_running_order(layers),
            tensors=infos,
            constants=weights,
        )

    def _initializers(self, proto: GraphProto) -> Iterator[tuple[TensorInfo, Weight]]:
        for item in proto.initializer:
            try:
                yield tensors.read_tensor(text(item.name), item, self._external)
            except (ModelError, NotFoundError):
                if _is_used(item.name, proto):  # graph editors leave others behind, without their data
                    raise

    def _constant(self, node: NodeProto) -> tuple[TensorInfo, Weight]:
        attribute = next((each for each in node.attribute if "value" in each.name), None)
        if attribute is None or len(node.output) != 1:
            raise ModelError(f"the Constant {node.name!r} must have a value and one output")
        name = text(node.output[0])
        if attribute.type == AttributeProto.TENSOR:
            return tensors.read_tensor(name, attribute.t, self._external)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return tensors.read_sparse_tensor(name, attribute.sparse_tensor, self._external)
        dtype = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else object
        value = onnx.numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
        return tensors.read_tensor(name, value, self._external)

    def _layer(self, node: NodeProto, name: str) -> Layer:
        attributes, verbatim = {}, []
        for attribute in node.attribute:
            value = self._attribute(attribute)
            if value is None:
                verbatim.append(self._verbatim(attribute))
            else:
                attributes[attribute.name] = value
        details: dict[str, Any] = {"attributes": tuple(verbatim)} if verbatim else {}
        if node.overload:
            details["overload"] = node.overload
        domain = _domain(node.domain)
        op = f"onnx.{domain}:{node.op_type}" if domain else f"onnx.{node.op_type}"
        inputs, outputs = tuple(map(text, node.input)), tuple(map(text, node.output))
        layer = Layer(name, op, inputs, outputs, attributes, details=details)
        if domain not in self._opsets:  # converters forget to import a domain, and onnxruntime allows it
            self._opsets[domain] = opsets.newest(domain)
            self._checker.opset_imports = self._opsets
        self._check_schema(layer)
        if not layer.bodies:
            return layer
        return replace(layer, captures=tuple(dict.fromkeys(n for b in layer.bodies for n in _captures(b))))

    def _attribute(self, proto: AttributeProto) -> Any:
        """The plain value, or None where the attribute could not be rebuilt from one."""
        if proto.type in _SCALAR_KINDS:
            return helper.get_attribute_value(proto)
        if proto.type in _LIST_KINDS:
            return tuple(helper.get_attribute_value(proto)) or None
        if proto.type == AttributeProto.TENSOR:
            return np.array(tensors.decode(*tensors.read_tensor(proto.name, proto.t, self._external)))
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g)
        if proto.type == AttributeProto.GRAPHS:
            return tuple(map(self.graph, proto.graphs)) or None
        return None

    def _verbatim(self, message: Message) -> bytes:
        self._embed_tensors(message)
        return message.SerializeToString()

    def _embed_tensors(self, message: Message) -> None:
        """No reference to a file may reach an engine, which would follow it unchecked."""
        if isinstance(message, TensorProto):
            message.CopyFrom(
                tensors.write_tensor(*tensors.read_tensor(message.name, message, self._external))
            )
            return
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if isinstance(value, Message) else value:
                    self._embed_tensors(child)

    def _check_schema(self, layer: Layer) -> None:
        """Operators that ONNX does not define, or has deprecated, are left for a backend to judge."""
        domain, op_type = split_op(layer)
        if layer.bodies or not onnx.defs.has(op_type, self._opsets[domain], domain):
            return
        if onnx.defs.get_schema(op_type, self._opsets[domain], domain).deprecated:
            return
        try:
            checker.check_node(to_node(layer), self._checker)
        except checker.ValidationError as error:
            raise ModelError(f"layer {layer.name!r}: {brief(str(error).partition('==>')[0], 300)}") from error


def _default_name(node: NodeProto) -> str:
    return next(filter(None, node.output), node.op_type)


def _is_used(name: str, proto: GraphProto) -> bool:
    declared = (value.name for value in (*proto.input, *proto.output))
    return name in declared or any(name in node.input for node in walk(proto.node))


def _captures(body: Graph) -> list[str]:
    """What a body uses from the graphs around it."""
    own = {*body.inputs, *body.constants, *body.producers}
    captured = [name for name in (*body.consumers, *body.outputs) if name not in own]
    check_dataflow(body, set(captured))
    return captured


def _in_running_order(layers: list[Layer]) -> tuple[Layer, ...]:
    """ONNX asks for sorted nodes, but graph editors write them unsorted and engines accept that."""
    producers = {name: layer for layer in layers for name in layer.writes}
    return tuple(post_order(layers, lambda layer: [producers[n] for n in layer.reads if n in producers]))
