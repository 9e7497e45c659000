"""Whatever can be loaded or served: a file, or a network."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import TypeAlias

from dinfer.compiler.network.builder import graph_of
from dinfer.compiler.network.network import Network
from dinfer.errors import UsageError
from dinfer.ir.dialects.files import read_signatures
from dinfer.ir.graph import Graph

ModelSource: TypeAlias = str | os.PathLike[str] | Network


def read_graphs(source: ModelSource) -> Mapping[str, Graph]:
    """By signature, the default one first."""
    if not isinstance(source, Network | str | os.PathLike):
        raise UsageError(f"A model is a path, a hub address or a Network, not {type(source).__name__}.")
    return {"": graph_of(source)} if isinstance(source, Network) else read_signatures(source)


def default_name(source: ModelSource) -> str:
    return source.name if isinstance(source, Network) else PurePath(source).stem


def label_of(source: ModelSource) -> str:
    """What a message calls it."""
    return f"the network {source.name!r}" if isinstance(source, Network) else str(source)[:1000]
