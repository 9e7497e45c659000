"""File formats. Each is imported only when a model needs it."""

import importlib
import os
from functools import cache
from pathlib import Path

from dinfer.ir.dialects.dialect import Dialect, ModelFile, Trait
from dinfer.ir.graph import Array, Graph, State

__all__ = ["Dialect", "ModelFile", "Trait", "constant_value", "get_dialect", "initial_value", "write_model"]

_DIALECTS = {
    "onnx": "OnnxDialect",
    "python": "PythonDialect",
    "tflite": "TfliteDialect",
    "tosa": "TosaDialect",
}


@cache
def get_dialect(name: str) -> Dialect:
    dialect: Dialect = getattr(importlib.import_module(f"{__name__}.{name}"), _DIALECTS[name])()
    return dialect


def constant_value(graph: Graph, name: str) -> Array:
    """The value of one of the graph's constants. It may be a read-only view of the model's file."""
    return get_dialect(graph.dialect).decode(graph.tensors[name], graph.constants[name])


def initial_value(graph: Graph, state: State) -> Array:
    """What the first run of a sequence finds in one of the graph's states. It may be read-only."""
    return get_dialect(graph.dialect).decode(graph.initial_info(state), state.initial)


def write_model(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes any subgraph as an ordinary file of its dialect, with the same inputs and outputs."""
    get_dialect(graph.dialect).write(graph, Path(path))
