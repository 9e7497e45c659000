"""Restates a model that is newer than onnxruntime in the newest versions that it accepts.

An operator that has not changed since then means the same in either opset.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import onnx
from onnx import TensorProto, helper

from dinfer.backend import Graph, Layer
from dinfer.ir.dialects.onnx.writer import split_op

Loads: TypeAlias = Callable[[bytes], bool]
"""Whether the engine opens a serialized model."""

# onnxruntime has had both for years, so no model up to these needs a trial.
_SAFE_IR_VERSION, _SAFE_OPSET = 10, 21


def restated(graph: Graph, loads: Loads) -> Graph:
    """Of the result's layers, those for which `changed_since` gives a reason must not be run."""
    ir_version, opsets = graph.details["ir_version"], dict(graph.details["opsets"])
    # Later IR versions add types and annotations. The engine refuses a type that it does not know.
    if _SAFE_IR_VERSION < ir_version <= onnx.IR_VERSION:
        ir_version = min(ir_version, _newest_versions(loads)[0])
    # A function names an opset of its own, and nobody can say what a future opset will change.
    if _SAFE_OPSET < opsets.get("", 0) <= onnx.defs.onnx_opset_version() and not graph.details.get(
        "functions"
    ):
        opsets[""] = min(opsets[""], _newest_versions(loads)[1])
    return replace(graph, details={**graph.details, "ir_version": ir_version, "opsets": opsets})


def changed_since(layer: Layer, original: Graph, older: Graph) -> str | None:
    """Why the layer does not mean in `older` what it does in `original`."""
    stated, accepted = (graph.details["opsets"].get("") for graph in (original, older))
    if stated == accepted:
        return None
    for domain, op_type in map(split_op, layer.walk()):
        if not domain and onnx.defs.has(op_type, stated):
            version = onnx.defs.get_schema(op_type, stated).since_version
            if version > accepted:
                return f"it has opsets up to {accepted}, and this {op_type} is from opset {version}"
    return None


def trial_model(ir_version: int = _SAFE_IR_VERSION, opset: int = _SAFE_OPSET) -> bytes:
    """A model with no layers, which shows only whether a session opens."""
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [])
    graph = helper.make_graph([], "trial", [value], [value])
    model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
    return model.SerializeToString()


@cache
def _newest_versions(loads: Loads) -> tuple[int, int]:
    def accepts(ir_version: int, opset: int) -> bool:
        return loads(trial_model(ir_version, opset))

    ir_versions = range(onnx.IR_VERSION, _SAFE_IR_VERSION, -1)
    ir_version = next((version for version in ir_versions if accepts(version, _SAFE_OPSET)), _SAFE_IR_VERSION)
    opsets = range(onnx.defs.onnx_opset_version(), _SAFE_OPSET, -1)
    return ir_version, next((opset for opset in opsets if accepts(ir_version, opset)), _SAFE_OPSET)
