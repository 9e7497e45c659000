"""From a path or a hub address to a graph. A file is recognised by its content, never by its name."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from dinfer.errors import Error, ModelError, UnavailableError, UsageError, brief, listing
from dinfer.ir.dialects import Dialect, ModelFile, data_files, get_dialect, hub
from dinfer.ir.dialects.copies import Copies
from dinfer.ir.graph import Graph, MappedFile

# The tags with which a serialized ONNX ModelProto can begin: one for each of its fields.
_ONNX_FIRST_BYTES = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72\xa2\xca\xd2"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    b"PK\x03\x04": "a zip archive (export a PyTorch or Keras model to ONNX or TFLite first)",
    b"\x89HDF": "an HDF5 file (export a Keras model to ONNX or TFLite first)",
    b"\x1f\x8b": "a gzip archive (unpack it first)",
    b"<": "an HTML or XML page (did the download fail?)",
}
# Trying again may help, so a server does not give the file up.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE)


def read_signatures(source: str | os.PathLike[str]) -> Mapping[str, Graph]:
    """Every signature of the model at a path or at `hf://owner/repo/file`, the default one first.

    It is read from copies, so its files may then be overwritten.
    """
    with Copies() as copies, _reading(source, copies) as (dialect, file):
        return {key: replace(graph, file=file.content) for key, graph in dialect.read(file).items()}


def read_subgraph(source: str | os.PathLike[str], index: int) -> Graph:
    """A TFLite file's subgraph by its number. Any other model has only the number 0."""
    with Copies() as copies, _reading(source, copies) as (dialect, file):
        if dialect.name == "tflite":
            from dinfer.ir.dialects.tflite import reader

            return replace(reader.read_subgraph(file, index), file=file.content)
        if index:
            raise UsageError(f"{os.fspath(source)} has no subgraph {index}; only TFLite files have several.")
        return replace(next(iter(dialect.read(file).values())), file=file.content)


@contextlib.contextmanager
def _reading(source: str | os.PathLike[str], copies: Copies) -> Iterator[tuple[Dialect, ModelFile]]:
    label = os.fspath(source)
    on_hub = label.startswith(hub.SCHEME)
    path = hub.download(label) if on_hub else Path(label)

    def fetch(location: str) -> MappedFile:
        data_files.check_relative(location)
        if on_hub:
            hub.download(hub.sibling(label, path, location))
        try:
            return copies.of(data_files.find(path, location))
        except OSError as error:
            if error.errno in _PASSING:
                raise _unreadable(error, f"{location!r} of {label}") from error
            raise ModelError(f"cannot be read: {error.strerror}") from error

    try:
        name = _recognise(path, label)  # first, since a wrong file may be huge
        content = copies.of(path)
    except OSError as error:
        raise _unreadable(error, label) from error
    dialect = get_dialect(name)
    try:
        yield dialect, ModelFile(path, content, fetch)
        copies.check_belong_together()
    except ModelError as error:
        raise ModelError(f"{label} is not a valid {dialect.name} model: {error}.") from error
    except Error:
        raise
    except Exception as error:
        # The formats' parsers follow whatever offsets they find, and fail in many ways on bad ones.
        raise ModelError(
            f"{label} is truncated or damaged, or is not an ONNX or TFLite model ({brief(error, 200)})."
        ) from error


def read_model(source: str | os.PathLike[str], signature: str | None = None) -> Graph:
    return pick_signature(read_signatures(source), signature, os.fspath(source))


def pick_signature(graphs: Mapping[str, Graph], signature: str | None, label: str) -> Graph:
    if signature is None:
        return next(iter(graphs.values()))
    if signature not in graphs:
        raise UsageError(f"{label} has no signature {signature!r}; it has {listing(filter(None, graphs))}.")
    return graphs[signature]


def files_of(path: Path) -> list[Path]:
    """A model's file and those that it names, present or not. One that cannot be parsed names none."""
    return [path, *data_files_of(path)]


def data_files_of(path: Path) -> dict[Path, str]:
    """The files that a model names, each with the SHA-1 that it states for it, if any."""
    try:
        status = path.stat()
        named = _locations(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        return {data_files.place_of(path, location): named[location] for location in sorted(named)}
    except (OSError, ModelError):
        return {}


@functools.lru_cache(4096)
def _locations(path: Path, _state: object) -> Mapping[str, str]:
    if _recognise(path, str(path)) != "onnx":
        return {}
    from dinfer.ir.dialects.onnx.external import locations

    with path.open("rb") as file, contextlib.suppress(ModelError, DecodeError, RecursionError):
        return locations(file)
    return {}


def _unreadable(error: OSError, label: str) -> Error:
    kind = UnavailableError if error.errno in _PASSING else ModelError
    return kind(f"Cannot read {label}: {error.strerror}.")


def _recognise(path: Path, label: str) -> str:
    if path.is_dir():
        raise ModelError(f"{label} is a folder; give the .onnx or .tflite file itself.")
    if path.exists() and not path.is_file():
        raise ModelError(f"{label} is not a regular file; save the model to one first.")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise ModelError(f"{label} is empty; expected an ONNX or TFLite model.")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[0] in _ONNX_FIRST_BYTES:
        return "onnx"
    hint = next((f" but {kind}" for magic, kind in _LOOKALIKES.items() if head.startswith(magic)), "")
    raise ModelError(f"{label} is not an ONNX or TFLite model{hint}.")
