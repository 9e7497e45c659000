"""Reads a TFLite file into validated graphs, one per signature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from dinfer.errors import ModelError, UsageError
from dinfer.ir.dialects.dialect import ModelFile
from dinfer.ir.dialects.tflite import metadata, tensors
from dinfer.ir.dialects.tflite.facts import BODY_OPTION, CUSTOM, SCALE_TENSOR_FIELDS
from dinfer.ir.dialects.tflite.tables import enum_names, items, options_table, schema, to_fields, to_plain
from dinfer.ir.dialects.tflite.validate import validate
from dinfer.ir.graph import Graph, Layer, MappedFile, State, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_OPERATORS = enum_names(schema.BuiltinOperator)


def read(file: ModelFile) -> Mapping[str, Graph]:
    model = _unpack(file)
    reader = _Reader(model, file.content)
    graphs = {
        _text(signature.signatureKey): reader.signature(signature) for signature in items(model.signatureDefs)
    }
    graphs = graphs or {"": reader.subgraph(0)}
    if not any(graph.outputs for graph in graphs.values()):
        raise ModelError("it has no outputs")
    return graphs


def read_subgraph(file: ModelFile, index: int) -> Graph:
    """With its signature's names, if it has one."""
    model = _unpack(file)
    if index >= (count := len(items(model.subgraphs))):
        raise UsageError(f"{file.path} has no subgraph {index}; it has {count}, numbered from 0.")
    reader = _Reader(model, file.content)
    signatures = (each for each in items(model.signatureDefs) if each.subgraphIndex == index)
    graph = next(map(reader.signature, signatures), None) or reader.subgraph(index)
    if not graph.outputs:
        raise UsageError(f"Subgraph {index} of {file.path} has no outputs, so there is nothing to run.")
    return graph


def _unpack(file: ModelFile) -> Any:
    # Unpacking makes views of the buffers, not copies.
    model = schema.ModelT.InitFromPackedBuf(file.content.bytes)
    if model.version != _SCHEMA_VERSION:
        raise ModelError(f"its schema version is {model.version}, not {_SCHEMA_VERSION}")
    return model


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _at(vector: Sequence[Item] | None, index: int, what: str) -> Item:
    if vector is None or not 0 <= index < len(vector):
        raise ModelError(f"it refers to {what} {index}, but has {len(vector or ())}")
    return vector[index]


class _Reader:
    def __init__(self, model: Any, content: MappedFile) -> None:
        self._model = model
        self._content = content
        self._address = np.frombuffer(content.bytes, np.uint8).ctypes.data
        self._graphs: dict[int, Graph | None] = {}

    def signature(self, table: Any) -> Graph:
        graph = self.subgraph(table.subgraphIndex)
        names = _tensor_names(self._model.subgraphs[table.subgraphIndex])

        def aliases(entries: Any, allowed: tuple[str, ...]) -> dict[str, str]:
            found = {_text(entry.name): _at(names, entry.tensorIndex, "tensor") for entry in items(entries)}
            return {alias: name for alias, name in found.items() if name in allowed}

        return replace(
            graph,
            input_aliases=aliases(table.inputs, graph.inputs),
            output_aliases=aliases(table.outputs, graph.outputs),
            details={"signature": _text(table.signatureKey)},
        )

    def subgraph(self, index: int) -> Graph:
        if index not in self._graphs:
            self._graphs[index] = None
            read = self._read_subgraph(_at(self._model.subgraphs, index, "subgraph"))
            self._graphs[index] = self._with_normalizations(read, index)
        graph = self._graphs[index]
        if graph is None:
            raise ModelError(f"subgraph {index} calls itself")
        return graph

    def _with_normalizations(self, graph: Graph, index: int) -> Graph:
        entry = next((each for each in items(self._model.metadata) if each.name == metadata.NAME), None)
        if entry is None:
            return graph
        try:
            data = bytes(self._buffer(entry.buffer).view())
        except ModelError:
            data = b""
        stated = zip(graph.inputs, metadata.input_normalizations(data, index, len(graph.inputs)), strict=True)
        inputs = {name: replace(graph.tensors[name], normalization=each) for name, each in stated}
        return replace(graph, tensors={**graph.tensors, **inputs})

    def _read_subgraph(self, table: Any) -> Graph:
        names = _tensor_names(table)
        tables = dict(zip(names, items(table.tensors), strict=True))
        infos = {name: _name_scale_tensors(tensors.read_tensor(t, name), names) for name, t in tables.items()}
        layer_names = UniqueNames()
        layers = [self._layer(op, table, names, infos, layer_names) for op in items(table.operators)]
        inputs, outputs = (
            tuple(_at(names, index, "tensor") for index in items(indices))
            for indices in (table.inputs, table.outputs)
        )
        computed = {*inputs, *(name for layer in layers for name in layer.writes)}
        read = {*outputs, *(name for layer in layers for name in layer.reads)}
        constants, variables = {}, []
        for name, tensor in tables.items():
            if name in computed or name not in read:
                continue
            weight = self._weight(tensor)
            if tensor.isVariable:
                variables.append(name)
            elif weight.length or math.prod(tensors.stored_shape(infos[name])) == 0 or tensor.sparsity:
                constants[name] = weight
                infos[name] = replace(infos[name], shape=tensors.stored_shape(infos[name]))
        for layer in layers:
            for name in layer.writes:
                # Converters cannot know what a custom operator returns, and store no shape for it.
                if layer.op_type.startswith(CUSTOM) and not infos[name].shape and not tables[name].hasRank:
                    infos[name] = replace(infos[name], shape=None)
        for name, info in infos.items():
            infos[name] = tensors.without_blank_scale(info, is_constant=name in constants)
        state = tuple(State(name, name, Weight.of(b"")) for name in variables)
        graph = Graph("tflite", _text(table.name), inputs, outputs, (), infos, constants, state)
        graph = graph.with_layers(layers)
        validate(graph)
        return replace(graph, state=tuple(State(n, n, tensors.initial_value(infos[n])) for n in variables))

    def _weight(self, tensor: Any) -> Weight:
        if getattr(tensor, "externalBuffer", 0):
            raise ModelError(f"{_text(tensor.name)!r} is kept in a separate file, which dinfer cannot read")
        return self._buffer(tensor.buffer)

    def _buffer(self, index: int) -> Weight:
        if index == 0:  # by convention the empty one
            return Weight.of(b"")
        buffer = _at(self._model.buffers, index, "buffer")
        if buffer.offset > 1:
            return self._appended(buffer.offset, buffer.size)
        if buffer.data is None or not len(buffer.data):
            return Weight.of(b"")
        return Weight(self._content, buffer.data.ctypes.data - self._address, len(buffer.data))

    def _appended(self, offset: int, size: int) -> Weight:
        """Bytes after the flatbuffer, where a file over 2 GiB keeps its weights."""
        if offset + size > self._content.size:
            raise ModelError(f"it is truncated: it has {self._content.size} bytes and needs {offset + size}")
        return Weight(self._content, offset, size)

    def _layer(
        self, op: Any, subgraph: Any, names: list[str], infos: Mapping[str, TensorInfo], taken: UniqueNames
    ) -> Layer:
        code = _at(self._model.operatorCodes, op.opcodeIndex, "operator code")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        if number not in _OPERATORS:
            raise ModelError(f"it uses operator {number}, which the installed ai-edge-litert does not know")
        op_type = CUSTOM + _text(code.customCode) if _OPERATORS[number] == "CUSTOM" else _OPERATORS[number]
        inputs, outputs = (
            tuple("" if index == -1 else _at(names, index, "tensor") for index in items(indices))
            for indices in (op.inputs, op.outputs)
        )
        details: dict[str, Any] = {"version": code.version}
        attributes: dict[str, Any] = {}
        for options in filter(None, (op.builtinOptions, op.builtinOptions2)):
            table = type(options).__name__.removesuffix("T")
            if table == options_table(op_type):  # LiteRT ignores another operator's
                details["options"] = table
                attributes = {key: self._option(key, value) for key, value in to_fields(options).items()}
        if op.largeCustomOptionsOffset > 1:
            large = self._appended(op.largeCustomOptionsOffset, op.largeCustomOptionsSize)
            attributes["custom_options"] = bytes(large.view())
        elif op.customOptions is not None:
            attributes["custom_options"] = bytes(op.customOptions)
        if items(op.intermediates):  # they hold no data, only the quantization of an LSTM's inner values
            details["intermediates"] = to_plain(
                [_at(subgraph.tensors, i, "tensor") for i in op.intermediates]
            )
        captures = tuple(
            scale
            for name in inputs
            if name
            for scale in infos[name].details.get("scale_tensors", {}).values()
        )
        name = taken.claim(next(filter(None, outputs), op_type))
        return Layer(name, f"tflite.{op_type}", inputs, outputs, attributes, captures, details)

    def _option(self, key: str, value: Any) -> Any:
        if not BODY_OPTION.search(key):
            return value
        return tuple(map(self.subgraph, value)) if isinstance(value, tuple) else self.subgraph(value)


def _tensor_names(subgraph: Any) -> list[str]:
    """The file's names, made unique. Inputs and outputs have the first pick."""
    given = [_text(tensor.name) for tensor in items(subgraph.tensors)]
    fallbacks = {index: f"input_{place}" for place, index in enumerate(items(subgraph.inputs))}
    for place, index in enumerate(items(subgraph.outputs)):
        fallbacks.setdefault(index, f"output_{place}")
    taken = UniqueNames()
    for index in sorted(range(len(given)), key=lambda index: index not in fallbacks):
        given[index] = taken.claim(given[index] or fallbacks.get(index, f"tensor_{index}"))
    return given


def _name_scale_tensors(info: TensorInfo, names: list[str]) -> TensorInfo:
    """Blockwise quantization keeps its scales in other tensors, whose indices change in a subgraph."""
    fields = info.details.get("quantization", {}).get("details", {})
    found = {
        key: _at(names, fields[key], "tensor") for key in SCALE_TENSOR_FIELDS if fields.get(key, -1) >= 0
    }
    return replace(info, details={**info.details, "scale_tensors": found}) if found else info
