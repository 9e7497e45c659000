"""JSON: nested lists, an object of them by name, or the Open Inference Protocol's tensors."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from dinfer.errors import brief
from dinfer.ir.graph import STRING, Array, Shape, format_shape
from dinfer.ir.graph.strings import as_bytes, string_array
from dinfer.ir.tensorfiles.shapes import counted
from dinfer.ir.tensorfiles.values import BadFile, BadValue, DType, parse

_MAX_RANK = 32


@dataclass(frozen=True)
class JsonTensor:
    """Values that wait for a type. Numbers are still their own text, as bytes, so none has lost a digit."""

    values: list[Any]
    shape: Shape

    def to_array(self, dtype: DType) -> Array:
        if dtype == STRING:
            strings = [_string(index, value) for index, value in enumerate(self.values)]
            return string_array(strings, self.shape)
        tokens = [value if type(value) is bytes else _token(value) for value in self.values]
        return parse(tokens, dtype).reshape(self.shape)

    def spelling(self, index: int) -> str:
        return _spelling(self.values[index])


def read_json(text: str) -> dict[str, JsonTensor]:
    try:
        content = json.loads(
            text,
            parse_float=str.encode,
            parse_int=str.encode,
            parse_constant=str.encode,
            object_pairs_hook=_without_repeats,
        )
    except json.JSONDecodeError as error:
        raise BadFile(f"this is not JSON at column {error.colno}: {error.msg}", error.lineno) from None
    except RecursionError as error:
        raise BadFile(f"is not JSON: {brief(error, 200)}") from None
    if not isinstance(content, dict):
        return {"": _tensor(content)}
    listed = [content] if _is_described(content) else content.get("inputs", content.get("outputs"))
    if isinstance(listed, list) and listed and all(map(_is_described, listed)):
        content = _without_repeats([(str(entry.get("name", "")), entry) for entry in listed])
    return {name: _tensor(value) for name, value in content.items()}


def as_json(name: str, array: Array, errors: str = "backslashreplace") -> dict[str, Any]:
    """The protocol's form. JSON has no number for NaN, infinity or a complex value, so those are strings."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors=errors)
        if isinstance(value, complex):
            return str(value).strip("()")
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    data = list(map(plain, array.ravel().tolist()))
    return {"name": name, "datatype": _datatype(array.dtype), "shape": list(array.shape), "data": data}


def write_json(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    tensors = [as_json(name, array, "surrogateescape") for name, array in arrays.items()]
    file.write(json.dumps({"outputs": tensors}).encode() + b"\n")


def _datatype(dtype: DType) -> str:
    return "BYTES" if dtype == STRING else dtype.name.replace("bfloat", "bf").replace("float", "fp").upper()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for name, value in pairs:
        if name in entries:
            raise BadFile(f"has {name!r} twice")
        entries[name] = value
    return entries


def _is_described(value: Any) -> bool:
    return isinstance(value, dict) and "data" in value and "shape" in value


def _tensor(value: Any) -> JsonTensor:
    if not _is_described(value):
        return _flatten(value)
    sizes, held = _flatten(value["shape"]), _flatten(value["data"])
    try:
        shape = tuple(sizes.to_array(np.dtype(np.uint32)).ravel().tolist())
    except BadValue as error:
        raise BadFile(f"has a shape with {sizes.spelling(error.index)} in it; expected sizes") from None
    nested_otherwise = len(held.shape) > 1 and held.shape != shape
    if len(held.values) != math.prod(shape) or nested_otherwise or len(shape) > _MAX_RANK:
        raise BadFile(
            f"has {counted(len(held.values), 'value')} as {format_shape(held.shape)}, "
            f"but states the shape {brief(format_shape(shape), 100)}, which takes {math.prod(shape):,}"
        )
    return JsonTensor(held.values, shape)


def _flatten(nested: Any) -> JsonTensor:
    values, shape = [nested], list[int]()
    while values and isinstance(values[0], list):
        if len(shape) == _MAX_RANK:
            raise BadFile(f"has lists nested more than {_MAX_RANK} deep")
        size = len(values[0])
        for index, row in enumerate(values):
            if not isinstance(row, list) or len(row) != size:
                place = format_shape([int(i) for i in np.unravel_index(index, shape)])
                found = f"a list of {len(row):,}" if isinstance(row, list) else _spelling(row)
                raise BadFile(f"has {found} at {place}, where the first list has {counted(size, 'value')}")
        values = [value for row in values for value in row]
        shape.append(size)
    return JsonTensor(values, tuple(shape))


def _token(value: Any) -> bytes:
    return value.encode(errors="replace") if isinstance(value, str) else _spelling(value).encode()


def _string(index: int, value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return as_bytes(value)
    except UnicodeError:
        raise BadValue(index, "is not valid Unicode") from None
    raise BadValue(index, "is not a string")


def _spelling(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return brief(value.decode() if isinstance(value, bytes) else json.dumps(value), 40)
