"""Checks one ONNX operator against its schema, and infers its results."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import checker, helper, shape_inference

from dinfer.compiler.network.arguments import Mismatch, merge_shapes, require
from dinfer.compiler.network.emitter import Stated
from dinfer.errors import brief
from dinfer.ir.dialects.onnx import tensors
from dinfer.ir.dialects.onnx.writer import split_op, to_node
from dinfer.ir.graph import Layer, TensorInfo, Weight

_ML_DOMAIN = "ai.onnx.ml"
_ML_VERSION = 4
_REAL_KINDS = (onnx.defs.OpSchema.AttrType.FLOAT, onnx.defs.OpSchema.AttrType.FLOATS)
_UNSUPPORTED_TYPE = re.compile(r"(?P<operand>\w+) typestr: .* unsupported type: tensor\((?P<type>\w+)\)")


def with_domain(opsets: Mapping[str, int], layer: Layer) -> dict[str, int]:
    domain = split_op(layer)[0]
    return {**opsets, domain: opsets.get(domain, _ML_VERSION if domain == _ML_DOMAIN else 1)}


def complete(
    layer: Layer,
    inputs: Sequence[TensorInfo],
    weights: Mapping[str, Weight],
    stated: Sequence[Stated],
    opsets: Mapping[str, int],
) -> tuple[Layer, list[TensorInfo]]:
    domain, op_type = split_op(layer)
    known = onnx.defs.has(op_type, opsets[domain], domain)
    require(known or domain, f"ONNX has no such operator at opset {opsets['']}")
    schema = onnx.defs.get_schema(op_type, opsets[domain], domain) if known else None
    reals = {key for key, item in schema.attributes.items() if item.type in _REAL_KINDS} if schema else ()
    layer = replace(layer, attributes={k: _plain(k, v, k in reals) for k, v in layer.attributes.items()})
    found: Mapping[str, onnx.TypeProto] = {}
    try:
        node = to_node(layer)
        if schema:
            found = shape_inference.infer_node_outputs(
                schema,
                node,
                {info.name: tensors.write_type(info).type for info in inputs},
                {
                    info.name: tensors.write_tensor(info, weights[info.name])
                    for info in inputs
                    if info.name in weights and weights[info.name].is_small
                },
                opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
            )
    except (checker.ValidationError, shape_inference.InferenceError, TypeError, ValueError) as error:
        raise Mismatch(_reworded(brief(error, 300), op_type, opsets[domain])) from None
    inferred = [tensors.read_type(name, found.get(name, onnx.TypeProto())) for name in layer.outputs]
    return layer, list(map(_reconcile, inferred, stated))


def _reworded(message: str, op_type: str, opset: int) -> str:
    if found := _UNSUPPORTED_TYPE.match(message):
        return f"at opset {opset}, ONNX's {op_type} does not take {found['type']} as its {found['operand']}"
    return message.removeprefix("[ShapeInferenceError] ")


def _plain(key: str, value: Any, is_real: bool) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return tuple(_plain(key, item, is_real) for item in value)
    if isinstance(value, np.ndarray):
        return value.copy()
    require(isinstance(value, str | bytes | int | float), f"{key} cannot be a {type(value).__name__}")
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    return float(np.float32(value)) if is_real or isinstance(value, float) else int(value)


def _reconcile(inferred: TensorInfo, stated: Stated) -> TensorInfo:
    if inferred.details:  # a sequence, a map or an optional
        return inferred
    dtype = stated.dtype if inferred.dtype is None else inferred.dtype
    shape = stated.shape if inferred.shape is None else merge_shapes(inferred.shape, stated.shape)
    require(
        dtype is not None and shape is not None, "its result cannot be inferred: give `dtype` and `shape`"
    )
    require(stated.dtype is None or stated.dtype == dtype, f"its result is {dtype}, not {stated.dtype}")
    return TensorInfo(inferred.name, dtype, shape, stated.quantization)
