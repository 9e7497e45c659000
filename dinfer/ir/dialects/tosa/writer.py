"""Writes a graph as a TOSA flatbuffer. Arm's own serializer would bring its pins into this environment."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from dinfer.errors import LimitError
from dinfer.ir.dialects.tosa import schema
from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight

_MAX_BYTES = 2**31 - 2**24  # a flatbuffer's limit, less room for the operators
_DATA_ALIGNMENT = 8


class _Offset(NamedTuple):
    """Of a string, vector or table that is written already."""

    value: int


class _Byte(NamedTuple):
    value: int


_Field = _Offset | _Byte | int | None


def serialize(graph: Graph) -> bytes:
    weight_bytes = sum(weight.length for weight in graph.constants.values())
    if weight_bytes > _MAX_BYTES:
        raise LimitError(
            f"{graph.name!r} has {weight_bytes:,} bytes of weights; a TOSA file holds under 2 GiB."
        )
    file = _File(weight_bytes)
    shapes = {name for name in graph.constants if schema.IS_SHAPE in graph.tensors[name].details}
    operators = [
        file.operator("CONST_SHAPE" if name in shapes else "CONST", (), (name,), ())
        for name in graph.constants
    ] + [
        file.operator(layer.op_type, layer.inputs, layer.outputs, _attributes(file, graph, layer))
        for layer in graph.layers
    ]
    tensors = [
        file.tensor(info, graph.constants.get(name))
        for name, info in graph.tensors.items()
        if name not in shapes
    ]
    block = file.table(
        file.string("main"),
        file.vector(operators),
        file.vector(tensors),
        file.strings(graph.inputs),
        file.strings(graph.outputs),
        file.vector([file.shape(name, weight) for name, weight in graph.constants.items() if name in shapes]),
    )
    region = file.table(file.string("main"), file.vector([block]))
    version = file.table(*schema.VERSION, _Byte(False))  # not a draft
    return file.finish(file.table(version, file.vector([region])))


def _attributes(file: "_File", graph: Graph, layer: Layer) -> list[_Field]:
    fields: list[_Field] = []
    for name in schema.ATTRIBUTES.get(layer.op_type, ()):
        value = layer.attributes[name] if name in layer.attributes else schema.DEFAULTS[name]
        if name in schema.ENUMS:
            fields.append(schema.ENUMS[name][value])
        elif name in schema.VALUES_OF_THE_INPUT_TYPE:
            fields.append(file.data(np.array(value, graph.tensors[layer.inputs[0]].dtype).tobytes()))
        elif isinstance(value, tuple):
            fields.append(file.integers(value))
        else:
            fields.append(_Byte(value) if isinstance(value, bool) else int(value))
    return fields


class _File:
    def __init__(self, weight_bytes: int) -> None:
        self._builder: Any = flatbuffers.Builder(weight_bytes + (1 << 16))
        self._builder.ForceDefaults(True)

    def operator(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Sequence[_Field]
    ) -> _Offset:
        code = schema.OPERATORS[op_type]
        return self.table(
            code, _Byte(code), self.table(*attributes), self.strings(inputs), self.strings(outputs)
        )

    def tensor(self, info: TensorInfo, weight: Weight | None) -> _Offset:
        assert info.static_shape is not None
        type_name, data = schema.TYPE_NAMES[info.dtype], weight.view() if weight else None
        if data is not None and type_name == "INT48":
            data = np.frombuffer(data, np.uint8).reshape(-1, 8)[:, :6].flatten().data
        return self.table(
            self.string(info.name),
            self.integers(info.static_shape),
            schema.TYPES[type_name],
            None if data is None else self.data(data),
        )

    def shape(self, name: str, weight: Weight) -> _Offset:
        return self.table(self.string(name), weight.length // 8, self.data(weight.view()))

    def table(self, *fields: _Field) -> _Offset:
        self._builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if isinstance(field, _Offset):
                self._builder.PrependUOffsetTRelativeSlot(slot, field.value, 0)
            elif isinstance(field, _Byte):
                self._builder.PrependUint8Slot(slot, int(field.value), 0)
            elif field is not None:
                self._builder.PrependInt32Slot(slot, field, 0)
        return _Offset(self._builder.EndObject())

    def string(self, text: str) -> _Offset:
        return _Offset(self._builder.CreateSharedString(text))

    def strings(self, texts: Iterable[str]) -> _Offset:
        return self.vector([self.string(text) for text in texts])

    def vector(self, items: Sequence[_Offset]) -> _Offset:
        self._builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            self._builder.PrependUOffsetTRelative(item.value)
        return _Offset(self._builder.EndVector())

    def integers(self, values: Sequence[int]) -> _Offset:
        return _Offset(self._builder.CreateNumpyVector(np.array(values, np.int32)))

    def data(self, content: bytes | memoryview) -> _Offset:
        self._builder.Prep(_DATA_ALIGNMENT, len(content))
        return _Offset(self._builder.CreateByteVector(bytes(content)))

    def finish(self, root: _Offset) -> bytes:
        self._builder.Finish(root.value, schema.FILE_IDENTIFIER)
        return bytes(self._builder.Output())
