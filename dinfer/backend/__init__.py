"""The interface for backends. Everything in `__all__` is public."""

from dinfer.backend.device import Allocator, DeviceWorkload
from dinfer.backend.interface import Backend, Counter, Device, LayerTime, Workload
from dinfer.errors import BackendError, InputError, LayersFailed, TransientError, UsageError
from dinfer.ir.dialects import constant_value, initial_value, write_model
from dinfer.ir.graph import Array, Graph, Layer, Quantization, TensorInfo

__all__ = [
    "Allocator",
    "Array",
    "Backend",
    "BackendError",
    "Counter",
    "Device",
    "DeviceWorkload",
    "Graph",
    "InputError",
    "Layer",
    "LayerTime",
    "LayersFailed",
    "Quantization",
    "TensorInfo",
    "TransientError",
    "UsageError",
    "Workload",
    "constant_value",
    "initial_value",
    "write_model",
]
