"""Crossing from one dialect to another. The folder `SOURCE_to_TARGET` has the rules, as its `LOWERING`."""

import importlib
import importlib.util
from typing import Any

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.compiler.lowering.table import CannotLower, Lowering
from dinfer.errors import UsageError
from dinfer.ir.graph import Graph

__all__ = ["Builder", "CannotLower", "Lowering", "Refusal", "find_lowering", "lower"]


def find_lowering(source: str, target: str) -> Lowering[Any] | None:
    """The table between two dialects, which is imported at its first use."""
    module = f"{__name__}.{source}_to_{target}"
    if not (source.isalnum() and target.isalnum() and importlib.util.find_spec(module)):
        return None
    lowering: Lowering[Any] = importlib.import_module(module).LOWERING
    return lowering


def lower(graph: Graph, target: str) -> Graph:
    """The graph in the dialect `target`. Raises CannotLower, with every layer that was refused."""
    if graph.dialect == target:
        return graph
    lowering = find_lowering(graph.dialect, target)
    if lowering is None:
        raise UsageError(f"There is no lowering from {graph.dialect} to {target}.")
    return lowering.lower(graph)
