"""The interface for backends. Everything in `__all__` is public."""

from dinfer.backend.interface import Backend, Workload
from dinfer.dialects import constant_value
from dinfer.errors import BackendError, InputError
from dinfer.graph import Graph, Layer, Quantization, TensorInfo

__all__ = [
    "Backend",
    "BackendError",
    "Graph",
    "InputError",
    "Layer",
    "Quantization",
    "TensorInfo",
    "Workload",
    "constant_value",
]
