"""From a file in any of the formats to the array that a tensor takes."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dinfer.errors import InputError, brief, listing
from dinfer.ir.graph import Array, Normalization, Shape, TensorInfo, format_shape
from dinfer.ir.graph.strings import string_array
from dinfer.ir.tensorfiles import values
from dinfer.ir.tensorfiles.images import IMAGE_MAGICS, IMAGE_SUFFIXES, read_image, stated_normalization
from dinfer.ir.tensorfiles.json_files import JsonTensor, read_json
from dinfer.ir.tensorfiles.npy import NPY_MAGIC, ZIP_MAGIC, read_npy, read_npz
from dinfer.ir.tensorfiles.shapes import counted, describe, shape_for_array, shape_for_count
from dinfer.ir.tensorfiles.tensor_proto import read_pb
from dinfer.ir.tensorfiles.text import read_text
from dinfer.ir.tensorfiles.values import MAX_BYTES, BadFile, BadValue, DoesNotFit, DType
from dinfer.text import decode_text

_BY_SUFFIX = {".npy": "npy", ".npz": "npz", ".pb": "pb", ".json": "json", ".bin": "raw", ".raw": "raw"}
_BY_SUFFIX |= dict.fromkeys(IMAGE_SUFFIXES, "image")
_BY_MAGIC = {NPY_MAGIC: "npy", ZIP_MAGIC: "npz"} | dict.fromkeys(IMAGE_MAGICS, "image")
_IF_NOT_TEXT = "Save it as UTF-8, or name raw values .bin; other formats are .npy, .npz, .pb and images"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadOptions:
    real: bool = False
    """Files hold the real values of quantized tensors, not the integers that are stored."""
    normalization: Normalization | None = None
    """For images. What it gives are real values. With none, the model's own applies."""
    real_flag: str = "-q"
    """How the user asks for `real`."""


class TensorFile:
    """A file's format is told by its extension, else by its first bytes, and else it is text."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = os.fspath(path)
        self.notice = ""
        """Of the latest read: why an image's plain pixels may not be what the model expects."""
        with self._naming_the_file():
            self._data = read_bytes(Path(path))
            magic = (kind for start, kind in _BY_MAGIC.items() if self._data.startswith(start))
            self.format = _BY_SUFFIX.get(Path(path).suffix.lower()) or next(magic, "text")
            self._tensors = self._parse()

    @property
    def names(self) -> list[str]:
        """Of the tensors in it, where the format has names."""
        return [name for name in self._tensors if name]

    def read(
        self, info: TensorInfo, options: ReadOptions, typical: Shape | None = None, entry: str | None = None
    ) -> Array:
        """`entry` picks one of several tensors, by default the one with the same name.

        `typical` is the shape to take where the file's count fits several.
        """
        with self._naming_the_file():
            if self.format == "image" and typical is not None and info.admits(typical):
                info = replace(info, shape=typical)
            if info.dtype is None:
                raise BadFile(f"cannot give {info.name!r}, which is not a tensor")
            if self.format == "image" and options.normalization is None:
                stated, self.notice = stated_normalization(info, options.real)
                options = replace(options, normalization=stated)
            normalized = self.format == "image" and options.normalization is not None
            real = values.is_quantized(info) and (options.real or normalized)
            dtype = values.real_type(info) if real else info.dtype
            advice = ""
            if values.is_quantized(info) and not real:
                advice = (
                    f". {info.name!r} is quantized: if the file holds real values, add {options.real_flag}"
                )
            if self.format == "text":
                array = read_text(self._data, self.label, info, dtype, typical, advice)
            elif self.format == "raw":
                array = self._raw(info, dtype, typical)
            elif self.format == "image":
                array = _convert(self._image(info, dtype, options), dtype, "")
            else:
                array = _convert(self._entry(entry or info.name), dtype, advice)
                array = array.reshape(shape_for_array(array.shape, info, typical))
            return self._quantize(array, info) if real else array

    def _parse(self) -> Mapping[str, Array | JsonTensor]:
        if self.format == "npy":
            return {"": read_npy(self._data)}
        if self.format == "npz":
            return read_npz(self._data)
        if self.format == "json":
            return read_json(decode_text(self._data, self.label, InputError))
        if self.format == "text":  # it is parsed as bytes, once the tensor's type is known
            text = decode_text(self._data, self.label, InputError, _IF_NOT_TEXT)
            del self._data  # or a large file would be in memory three times
            self._data = text.encode()
        return read_pb(self._data) if self.format == "pb" else {}

    def _entry(self, name: str) -> Array | JsonTensor:
        if len(self._tensors) == 1:
            return next(iter(self._tensors.values()))
        if name not in self._tensors:
            raise BadFile(f"has no tensor {name!r}; it has {listing(self._tensors)}")
        return self._tensors[name]

    def _raw(self, info: TensorInfo, dtype: DType, typical: Shape | None) -> Array:
        if dtype.hasobject:
            return string_array([self._data], shape_for_count(1, info, typical))
        count, odd = divmod(len(self._data), dtype.itemsize)
        size = f"{counted(len(self._data), 'byte')}, at {dtype.itemsize} for each {dtype}"
        if odd:
            takes = "" if info.static_shape is None else f" takes {np.prod(info.static_shape, dtype=int):,}"
            raise BadFile(f"has {size}: {count:,} values and part of another, but {describe(info)}{takes}")
        try:
            shape = shape_for_count(count, info, typical)
        except BadFile as error:
            raise BadFile(f"{error} (the file is {size})") from None
        return values.convert(np.frombuffer(self._data, dtype).reshape(shape).copy(), dtype)

    def _image(self, info: TensorInfo, dtype: DType, options: ReadOptions) -> Array:
        pixels = read_image(self._data, info, options.normalization)
        if dtype == np.int8 and options.normalization is None:  # as TFLite's own examples feed such models
            return pixels.astype(np.int16) - 128
        return pixels

    def _quantize(self, real: Array, info: TensorInfo) -> Array:
        if np.isnan(real).any():
            raise BadFile(f"holds NaN, which the quantized {info.name!r} cannot")
        if saturated := values.count_saturated(real, info):
            count = counted(saturated, "value")
            _log.warning("%s: %s beyond the range of %r saturated.", self.label, count, info.name)
        return values.quantize(real, info)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BadFile as error:
            line = "" if error.line is None else f", line {error.line}:"
            raise InputError(f"{self.label}{line} {error}.") from error


def read_tensor(path: str | os.PathLike[str], info: TensorInfo, options: ReadOptions | None = None) -> Array:
    return TensorFile(path).read(info, options or ReadOptions())


def read_bytes(path: Path) -> bytes:
    """A pipe will do, so this reads only once."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; expected a file.")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_BYTES or len(data := file.read() if size else file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"{path} is over the limit of 2 GiB.")
            return data
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _convert(held: Array | JsonTensor, dtype: DType, advice: str) -> Array:
    try:
        if isinstance(held, JsonTensor):
            return held.to_array(dtype)
        if advice and held.dtype.kind == "f":  # whole or not, floats may well be real values
            raise BadFile(f"holds {held.dtype} values; expected {dtype}{advice}")
        return values.convert(held, dtype)
    except BadValue as error:
        value = held.spelling(error.index) if isinstance(held, JsonTensor) else held.flat[error.index]
        place = format_shape([int(index) for index in np.unravel_index(error.index, held.shape)])
        advice = advice if isinstance(error, DoesNotFit) else ""
        raise BadFile(f"has {brief(value, 50)} at {place}, which {error}{advice}") from None
