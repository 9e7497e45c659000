"""Reads a model whose files may be overwritten while it is served."""

from collections.abc import Mapping

from dinfer.errors import UnavailableError
from dinfer.graph import Graph, MappedFile
from dinfer.network import label_of, read_graphs
from dinfer.repository.entries import Version, stamp_of


def read_snapshot(version: Version) -> Mapping[str, Graph]:
    """Its weights are needed again whenever a worker is replaced, so they are copied to private files."""
    graphs = read_graphs(version.source)
    sources = (weight.source for graph in graphs.values() for weight in graph.weights())
    try:
        for file in {source for source in sources if isinstance(source, MappedFile)}:
            file.detach()
    except OSError as error:
        raise UnavailableError(f"Cannot copy {label_of(version.source)}: {error.strerror}.") from None
    if stamp_of(path for path, *_ in version.stamp) != version.stamp:
        raise UnavailableError(f"{label_of(version.source)} changed while it was read.")
    return graphs
