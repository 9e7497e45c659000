"""Parses an ONNX file without reading its weights.

Protobuf's parser would copy every weight into memory and forget where it came from. So the wire format
is walked first, and each large `raw_data` is replaced by a reference to its place in the file.
"""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from onnx import ModelProto, TensorProto

from dinfer.errors import ModelError
from dinfer.ir.graph import SMALL_WEIGHT_BYTES

THIS_FILE = "#model"
"""The external-data location of a weight that lies in the model's own file."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class FileSlices:
    """A file that is sliced as a view is. Unlike a mapping, it is safe if the file is cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __len__(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def __getitem__(self, part: slice) -> bytes:
        self._file.seek(part.start)
        return self._file.read(part.stop - part.start)


_Content = memoryview | FileSlices


def parse_skeleton(data: _Content) -> ModelProto:
    return ModelProto.FromString(_strip(data, 0, len(data), ModelProto.DESCRIPTOR))


def _strip(data: _Content, start: int, end: int, message: Any) -> bytes:
    parts: list[bytes | memoryview] = []
    reference = b""
    for number, field_start, payload, field_end in _fields(data, start, end):
        field = message.fields_by_number.get(number) if field_end - payload > SMALL_WEIGHT_BYTES else None
        if field is not None and field.full_name == "onnx.TensorProto.raw_data":
            reference = _reference(payload, field_end - payload)
        elif field is not None and field.message_type is not None:
            inner = _strip(data, payload, field_end, field.message_type)
            parts += [_encode_varint(number << 3 | _DELIMITED), _encode_varint(len(inner)), inner]
        else:
            parts.append(data[field_start:field_end])
    # The reference goes last, so that it overrides a `data_location` that the file spells out.
    return b"".join([*parts, reference])


def _reference(offset: int, length: int) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", THIS_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _fields(data: _Content, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, start, start of payload and end."""
    while position < end:
        start = position
        tag, payload = _decode_varint(data, position, end)
        if tag & 7 == _DELIMITED:
            length, payload = _decode_varint(data, payload, end)
            position = payload + length
        elif tag & 7 == _VARINT:
            position = _decode_varint(data, payload, end)[1]
        elif tag & 7 in (_FIXED64, _FIXED32):
            position = payload + (8 if tag & 7 == _FIXED64 else 4)
        else:
            raise ModelError(f"it is damaged at byte {start}, or is some other kind of file")
        if position > end:
            raise ModelError(f"it is truncated or damaged: a field at byte {start} runs past its end")
        yield tag >> 3, start, payload, position


def _decode_varint(data: _Content, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : min(end, position + 10)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ModelError(f"it is truncated or damaged at byte {position}")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
