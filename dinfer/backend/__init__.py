"""The interface for backends. Everything in `__all__` is public."""

from dinfer.backend.interface import Backend, Workload
from dinfer.dialects import constant_value, write_model
from dinfer.errors import BackendError, InputError, UsageError
from dinfer.graph import Array, Graph, Layer, Quantization, TensorInfo

__all__ = [
    "Array",
    "Backend",
    "BackendError",
    "Graph",
    "InputError",
    "Layer",
    "Quantization",
    "TensorInfo",
    "UsageError",
    "Workload",
    "constant_value",
    "write_model",
]
