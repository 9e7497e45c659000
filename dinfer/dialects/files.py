"""From a path or a hub address to a graph. A file is recognised by its content, never by its name."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dinfer.dialects import Dialect, ModelFile, get_dialect, hub
from dinfer.errors import Error, ModelError, UsageError, brief, listing
from dinfer.graph import Graph, MappedFile

# The tags with which a serialized ONNX ModelProto can begin: one for each of its fields.
_ONNX_FIRST_BYTES = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72\xa2\xca\xd2"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    b"PK\x03\x04": "a zip archive (export a PyTorch or Keras model to ONNX or TFLite first)",
    b"\x89HDF": "an HDF5 file (export a Keras model to ONNX or TFLite first)",
    b"\x1f\x8b": "a gzip archive (unpack it first)",
    b"<": "an HTML or XML page (did the download fail?)",
}


def read_signatures(source: str | os.PathLike[str], private: bool = False) -> Mapping[str, Graph]:
    """Every signature of the model at a path or at `hf://owner/repo/file`, the default one first.

    With `private` it is read from copies, so that its files may then be overwritten.
    """
    with _reading(source, private) as (dialect, file):
        return dialect.read(file)


def read_subgraph(source: str | os.PathLike[str], index: int) -> Graph:
    """A TFLite file's subgraph by its number. Any other model has only the number 0."""
    with _reading(source) as (dialect, file):
        if dialect.name == "tflite":
            from dinfer.dialects.tflite import reader

            return reader.read_subgraph(file, index)
        if index:
            raise UsageError(f"{os.fspath(source)} has no subgraph {index}; only TFLite files have several.")
        return next(iter(dialect.read(file).values()))


@contextlib.contextmanager
def _reading(source: str | os.PathLike[str], private: bool = False) -> Iterator[tuple[Dialect, ModelFile]]:
    label = os.fspath(source)
    on_hub = label.startswith(hub.SCHEME)
    path = hub.download(label) if on_hub else Path(label)

    def fetch(relative: str) -> None:
        if on_hub:
            hub.download(hub.sibling(label, relative))

    content = _open(path, label, private)
    dialect = get_dialect(_recognise(content, label))
    try:
        yield dialect, ModelFile(path, content, fetch, private)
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


def _open(path: Path, label: str, private: bool) -> MappedFile:
    try:
        if path.is_dir():
            raise ModelError(f"{label} is a folder; give the .onnx or .tflite file itself.")
        if path.exists() and not path.is_file():
            raise ModelError(f"{label} is not a regular file; save the model to one first.")
        return MappedFile.open(path, private)
    except OSError as error:
        raise ModelError(f"Cannot read {label}: {error.strerror}.") from error


def _recognise(content: MappedFile, label: str) -> str:
    head = bytes(content.bytes[:32])
    if not head:
        raise ModelError(f"{label} is empty; expected an ONNX or TFLite model.")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[0] in _ONNX_FIRST_BYTES:
        return "onnx"
    hint = next((f" but {kind}" for magic, kind in _LOOKALIKES.items() if head.startswith(magic)), "")
    raise ModelError(f"{label} is not an ONNX or TFLite model{hint}.")
