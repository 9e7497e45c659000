"""Writes any TFLite graph as a model."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from dinfer.ir.dialects.tflite.facts import CUSTOM
from dinfer.ir.dialects.tflite.tables import from_fields, from_plain, schema
from dinfer.ir.dialects.tflite.tensors import write_tensor
from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight

# A flatbuffer stops at 2 GiB and is built in memory. Past this size, weights follow it in the file.
MAX_EMBEDDED_BYTES = 1 << 28
_ALIGNMENT = 64
_BUFFER_OFFSET_SLOT = 6


def write(graph: Graph, path: Path, append: bool = False) -> None:
    """State that is not updated in place becomes further inputs and outputs, after the graph's own."""
    writer = _Writer(append or sum(weight.length for weight in graph.weights()) > MAX_EMBEDDED_BYTES)
    writer.add_subgraph(graph)
    if graph.input_aliases or graph.output_aliases:
        writer.add_signature(graph)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    head = builder.Output()
    model = schema.Model.GetRootAs(head)
    with path.open("wb") as file:
        file.seek(len(head))
        for index, weight in writer.appended.items():
            table = model.Buffers(index)._tab
            offset = file.seek(-file.tell() % _ALIGNMENT, 1)
            struct.pack_into("<Q", head, table.Pos + table.Offset(_BUFFER_OFFSET_SLOT), offset)
            weight.write_to(file)
        file.write(bytes(_ALIGNMENT if writer.appended else 0))  # vector kernels read a little past the end
        file.seek(0)
        file.write(head)


def tensor_indices(graph: Graph) -> Mapping[str, int]:
    """Where each tensor stands in the written subgraph."""
    return {name: index for index, name in enumerate(graph.tensors)}


class _AlignedBuffer:
    """In place of the schema's BufferT, which does not align its data as kernels need."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, self._weight.length)
        data = builder.CreateByteVector(bytes(self._weight.view()))
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


class _Writer:
    def __init__(self, append: bool) -> None:
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], description="dinfer", buffers=[schema.BufferT()]
        )
        self.appended: dict[int, Weight] = {}
        self._append = append
        self._codes: dict[tuple[str, int], int] = {}
        self._subgraphs: dict[Graph, int] = {}

    def add_subgraph(self, graph: Graph) -> int:
        if graph in self._subgraphs:
            return self._subgraphs[graph]
        self._subgraphs[graph] = len(self.model.subgraphs)
        table = schema.SubGraphT(name=graph.name)
        self.model.subgraphs.append(table)
        indices = {**tensor_indices(graph), "": -1}
        table.tensors = [self._tensor(graph, info, indices) for info in graph.tensors.values()]
        passed = [state for state in graph.state if state.before != state.after]
        table.inputs = [indices[name] for name in (*graph.inputs, *(state.before for state in passed))]
        table.outputs = [indices[name] for name in graph.outputs]
        table.outputs += [indices[state.after] for state in passed if state.after not in graph.outputs]
        for state in graph.state:
            table.tensors[indices[state.before]].isVariable = state.before == state.after
        table.operators = [self._operator(layer, table, indices) for layer in graph.layers]
        return self._subgraphs[graph]

    def add_signature(self, graph: Graph) -> None:
        indices = tensor_indices(graph)
        inputs, outputs = (
            [schema.TensorMapT(alias, indices[name]) for alias, name in aliases.items()]
            for aliases in (graph.input_aliases, graph.output_aliases)
        )
        key = graph.details.get("signature", "serving_default")
        self.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, key, 0)]

    def _tensor(self, graph: Graph, info: TensorInfo, indices: Mapping[str, int]) -> Any:
        table = write_tensor(info)
        if scale_tensors := info.details.get("scale_tensors"):
            moved = {field: indices[name] for field, name in scale_tensors.items()}
            table.quantization.details = from_plain({**info.details["quantization"]["details"], **moved})
        weight = graph.constants.get(info.name)
        if weight is not None and weight.length:
            table.buffer = len(self.model.buffers)
            if self._append and not weight.is_small:
                self.appended[table.buffer] = weight
                self.model.buffers.append(schema.BufferT(offset=1, size=weight.length))  # patched later
            else:
                self.model.buffers.append(_AlignedBuffer(weight))
        return table

    def _operator(self, layer: Layer, subgraph: Any, indices: Mapping[str, int]) -> Any:
        op = schema.OperatorT(self._code(layer))
        op.inputs = [indices[name] for name in layer.inputs]
        op.outputs = [indices[name] for name in layer.outputs]
        if options := layer.details.get("options"):
            table = from_fields(options, {key: self._option(v) for key, v in layer.attributes.items()})
            if hasattr(schema.BuiltinOptions, options):
                op.builtinOptionsType, op.builtinOptions = getattr(schema.BuiltinOptions, options), table
            else:
                op.builtinOptions2Type, op.builtinOptions2 = getattr(schema.BuiltinOptions2, options), table
        if "custom_options" in layer.attributes:
            op.customOptions = np.frombuffer(layer.attributes["custom_options"], np.uint8)
        if intermediates := from_plain(layer.details.get("intermediates")):
            op.intermediates = [len(subgraph.tensors) + place for place in range(len(intermediates))]
            for tensor in intermediates:
                tensor.buffer = 0
                subgraph.tensors.append(tensor)
        return op

    def _option(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._option, value))
        return self.add_subgraph(value) if isinstance(value, Graph) else value

    def _code(self, layer: Layer) -> int:
        key = layer.op_type, layer.details.get("version", 1)
        if key not in self._codes:
            self._codes[key] = len(self._codes)
            custom = layer.op_type.removeprefix(CUSTOM) if layer.op_type.startswith(CUSTOM) else None
            number = getattr(schema.BuiltinOperator, layer.op_type if custom is None else "CUSTOM")
            old_number = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            self.model.operatorCodes.append(schema.OperatorCodeT(old_number, custom, key[1], number))
        return self._codes[key]
