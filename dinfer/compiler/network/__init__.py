"""Builds graphs in code. Only `Network` is public, as `dinfer.Network`."""

from dinfer.compiler.network.builder import graph_of
from dinfer.compiler.network.network import Network
from dinfer.compiler.network.source import ModelSource, default_name, label_of, read_graphs

__all__ = ["ModelSource", "Network", "default_name", "graph_of", "label_of", "read_graphs"]
