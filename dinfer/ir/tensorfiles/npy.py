"""NumPy's .npy and .npz files. They never hold pickles."""

import io
import math
import zipfile
from collections.abc import Mapping
from typing import IO

import numpy as np

from dinfer.errors import brief
from dinfer.ir.graph import Array, format_shape
from dinfer.ir.graph.strings import map_to_bytes
from dinfer.ir.tensorfiles.values import MAX_BYTES, BadFile

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"


def read_npy(data: bytes) -> Array:
    """Unlike `numpy.load`, this allocates nothing on the word of a header."""
    if not data.startswith(NPY_MAGIC):
        raise BadFile("is not a .npy file; write it with numpy.save")
    file, formats = io.BytesIO(data), np.lib.format
    try:
        first_version = formats.read_magic(file) == (1, 0)
        read_header = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    except Exception as error:
        raise BadFile(f"is a damaged .npy file: {brief(error, 200)}") from error
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        kind = "Python objects" if dtype.hasobject else f"values of the type {brief(dtype, 80)}"
        raise BadFile(f"holds {kind}; expected an array of numbers or strings")
    held, needed = len(data) - file.tell(), math.prod(shape) * dtype.itemsize
    if held != needed or min(shape, default=0) < 0:
        raise BadFile(
            f"is a damaged .npy file, or several joined: it has {held:,} bytes of values, "
            f"but {dtype} {format_shape(shape)} takes {needed:,}"
        )
    array = np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if by_columns else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def read_npz(data: bytes) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if other := [member.filename for member in members if not member.filename.endswith(".npy")]:
                raise BadFile(f"is a zip archive with {other[0]!r} in it; expected one from numpy.savez")
            if sum(member.file_size for member in members) > MAX_BYTES:
                raise BadFile("unpacks to more than the limit of 2 GiB")
            return {member.filename[:-4]: read_npy(archive.read(member)) for member in members}
    except BadFile:
        raise
    except Exception as error:
        raise BadFile(f"is not a .npz file, or is damaged: {brief(error, 200)}") from error


def write_npy(file: IO[bytes], array: Array) -> None:
    np.lib.format.write_array(file, _storable(array), allow_pickle=False)


def write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot store a tensor named `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def _storable(array: Array) -> Array:
    """The format has no variable-length strings and no bfloat16 or the like, whose values float32 holds."""
    if not array.dtype.hasobject:
        return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
    strings = map_to_bytes(array)
    if any(string.endswith(b"\0") for string in strings.flat):
        raise BadFile("cannot hold a string that ends in a zero byte; write .json or text")
    return strings.astype(bytes)
