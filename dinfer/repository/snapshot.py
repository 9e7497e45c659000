"""Reads a model whose files may be overwritten while it is served."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from dinfer.errors import ModelError, UnavailableError
from dinfer.graph import Graph, MappedFile
from dinfer.graph.scratch import scratch_folder
from dinfer.network import read_graphs
from dinfer.repository.entries import Version, stamp_of


def read_snapshot(version: Version) -> Mapping[str, Graph]:
    """Its weights are needed again whenever a worker is replaced, so they are copied to private files."""
    if not isinstance(version.source, str | os.PathLike) or not os.path.isfile(version.source):
        return read_graphs(version.source)  # a network, a file of the hub, or an error
    path = Path(version.source)
    try:
        graphs = _read_copy(path) or _read_with_external_data(path)
    except OSError as error:
        kind = ModelError if isinstance(error, PermissionError) else UnavailableError
        raise kind(f"Cannot make a temporary copy of {path}: {error.strerror}.") from None
    if stamp_of(file for file, *_ in version.stamp) != version.stamp:
        raise UnavailableError(f"{path} changed while it was read.")
    return graphs


def _read_copy(path: Path) -> Mapping[str, Graph] | None:
    """A mapped file that is cut short ends the process that reads it, and a reader keeps views into it."""
    with scratch_folder(path.stat().st_size) as folder:
        copy = shutil.copyfile(path, Path(folder, path.name))
        try:
            return read_graphs(copy)
        except ModelError as error:
            if "the external data of" in str(error):
                return None
            raise ModelError(str(error).replace(str(copy), str(path))) from error


def _read_with_external_data(path: Path) -> Mapping[str, Graph]:
    """Only reading it shows which files those are."""
    graphs = read_graphs(path)
    sources = (weight.source for graph in graphs.values() for weight in graph.weights())
    for file in {source for source in sources if isinstance(source, MappedFile)}:
        file.detach()
    return graphs
