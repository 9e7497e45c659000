"""Text that reads back exactly, in the form of ExecuteNetwork's output files or as CSV."""

import json
from collections.abc import Iterator
from typing import IO

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer.ir.graph.strings import as_bytes
from dinfer.ir.tensorfiles.values import BadFile, type_name

TYPE_NAME = rb"(?:B?Float|Signed|Unsigned|Complex|QAsymm|QSymm)\w+|Boolean|String"

_QUANTIZED_NAMES = {"uint8": "QAsymmU8", "int8": "QAsymmS8", "int16": "QSymmS16"}
_PLAIN_NAMES = {"bool": "Boolean", "bfloat16": "BFloat16"}
_CHUNK_VALUES = 1 << 16


def write_text(file: IO[bytes], info: TensorInfo, array: Array) -> None:
    name = " ".join(info.name.splitlines())[:1000]
    file.write(f"{name}, {_armnn_type(info, array)} : ".encode(errors="replace"))
    for piece in in_words(array):
        file.write(piece.encode())


def write_csv(file: IO[bytes], array: Array) -> None:
    """A row for each run of the last dimension."""
    if array.dtype.hasobject:
        raise BadFile("cannot hold strings; write .json or .txt")
    for row in array.reshape(-1, array.shape[-1] if array.ndim else 1) if array.size else ():
        file.write(",".join(spell(row)).encode() + b"\n")


def in_words(array: Array) -> Iterator[str]:
    """Pieces of one line, with a space after each value."""
    flat = array.reshape(-1)
    if flat.dtype.hasobject:
        yield ", ".join(spell(flat))
        return
    for start in range(0, flat.size, _CHUNK_VALUES):
        yield " ".join(spell(flat[start : start + _CHUNK_VALUES])) + " "


def spell(flat: Array) -> list[str]:
    """Each value in the fewest digits that read back as it."""
    if flat.dtype.hasobject:
        return [json.dumps(as_bytes(value).decode(errors="surrogateescape")) for value in flat]
    if flat.dtype.kind == "c":
        return [str(value).strip("()") for value in flat.tolist()]
    if flat.dtype.type.__module__ != "numpy":
        flat = flat.astype(np.int8 if "int" in flat.dtype.name else np.float32)
    if flat.dtype.kind != "f" or flat.dtype == np.float64:
        return list(map(str, (flat.astype(np.uint8) if flat.dtype.kind == "b" else flat).tolist()))
    words: list[str] = flat.astype(str).tolist()
    # A reader rounds to float64 first, which takes a rare float32, such as 7.038531e-26, to its neighbour.
    read_back = np.fromiter(map(float, words), np.float64, len(words)).astype(flat.dtype)
    for index in np.flatnonzero(read_back != flat):
        words[index] = str(float(flat[index]))
    return words


def _armnn_type(info: TensorInfo, array: Array) -> str:
    name = type_name(array.dtype)
    if name == "int8" and info.quantization is not None and info.quantization.axis is not None:
        return "QSymmS8"
    general = name.replace("uint", "unsigned").replace("int", "signed").capitalize()
    return _QUANTIZED_NAMES.get(name) or _PLAIN_NAMES.get(name, general)
