"""Graphs as plain immutable data. Nothing here knows an operator or a file format."""

from dinfer.ir.graph.graph import BOUNDARY_INPUTS, Graph, Layer, SharedVariable, State
from dinfer.ir.graph.tensor import (
    STRING,
    Array,
    Dim,
    Normalization,
    Quantization,
    Shape,
    TensorInfo,
    format_shape,
)
from dinfer.ir.graph.weight import SMALL_WEIGHT_BYTES, MappedFile, Weight

__all__ = [
    "BOUNDARY_INPUTS",
    "SMALL_WEIGHT_BYTES",
    "STRING",
    "Array",
    "Dim",
    "Graph",
    "Layer",
    "MappedFile",
    "Normalization",
    "Quantization",
    "Shape",
    "SharedVariable",
    "State",
    "TensorInfo",
    "Weight",
    "format_shape",
]
