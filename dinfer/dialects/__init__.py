"""File formats. Each is imported only when a model needs it."""

import importlib
from functools import cache

from dinfer.dialects.dialect import Dialect, ModelFile, Trait
from dinfer.graph import Array, Graph

__all__ = ["Dialect", "ModelFile", "Trait", "constant_value", "get_dialect"]

_DIALECTS = {"onnx": "OnnxDialect", "tflite": "TfliteDialect"}


@cache
def get_dialect(name: str) -> Dialect:
    dialect: Dialect = getattr(importlib.import_module(f"{__name__}.{name}"), _DIALECTS[name])()
    return dialect


def constant_value(graph: Graph, name: str) -> Array:
    """The value of one of the graph's constants. It may be a read-only view of the model's file."""
    return get_dialect(graph.dialect).decode(graph.tensors[name], graph.constants[name])
