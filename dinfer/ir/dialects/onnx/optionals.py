"""The inputs that a caller may leave out."""

from collections.abc import Container
from dataclasses import replace

from onnx import ModelProto

from dinfer.ir.dialects.onnx.tensors import read_type, text
from dinfer.ir.graph import TensorInfo

# Before this, every initializer had to be listed as an input, so the listing meant nothing.
_OVERRIDABLE_SINCE_IR = 4


def optional_inputs(model: ModelProto, constants: Container[str]) -> dict[str, TensorInfo]:
    """Those of the optional type, as the value that they hold, and those that have an initializer."""
    found = {}
    for value in model.graph.input:
        name = text(value.name)
        if value.type.HasField("optional_type"):
            found[name] = read_type(name, value.type.optional_type.elem_type)
        elif name in constants and model.ir_version >= _OVERRIDABLE_SINCE_IR:
            found[name] = read_type(name, value.type)
    return {name: replace(info, optional=True) for name, info in found.items()}
