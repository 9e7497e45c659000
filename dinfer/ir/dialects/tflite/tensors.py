"""TFLite's tensors, to and from dinfer's."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from dinfer.errors import ModelError
from dinfer.ir.dialects.tflite.tables import enum_names, from_plain, items, schema, to_plain
from dinfer.ir.graph import STRING, Array, Quantization, Shape, TensorInfo, Weight
from dinfer.ir.graph.strings import string_array

_TYPE_NAMES = enum_names(schema.TensorType)
_NOT_TENSORS = ("RESOURCE", "VARIANT")
_PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}
_DTYPES: dict[int, np.dtype[Any]] = {
    code: STRING if name == "STRING" else np.dtype(getattr(ml_dtypes, name.lower(), name.lower()))
    for code, name in _TYPE_NAMES.items()
    if name not in _NOT_TENSORS
}
_TYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read_tensor(table: Any, name: str) -> TensorInfo:
    if table.type not in _TYPE_NAMES:
        raise ModelError(f"the tensor {name!r} has the unknown type {table.type}")
    stored, signature = tuple(items(table.shape)), items(table.shapeSignature)
    if min(stored, default=0) < 0:
        raise ModelError(f"the tensor {name!r} has the shape {list(stored)}")
    details: dict[str, Any] = {}
    shape: tuple[int | None, ...] = stored
    if len(signature) == len(stored) and -1 in signature:
        shape = tuple(None if free == -1 else size for free, size in zip(signature, stored, strict=True))
        details["stored_shape"] = stored
    if table.type not in _DTYPES:
        details["type"] = table.type
    if table.sparsity is not None:
        details["sparsity"] = to_plain(table.sparsity)
    if table.variantTensors:
        details["variant_tensors"] = to_plain(table.variantTensors)
    if table.quantization is not None and table.quantization.details is not None:
        details["quantization"] = to_plain(table.quantization)
    quantization = _read_quantization(table.quantization, stored)
    return TensorInfo(name, _DTYPES.get(table.type), shape, quantization, details)


def _read_quantization(table: Any, shape: Shape) -> Quantization | None:
    scales = tuple(items(table.scale)) if table is not None else ()
    if not scales:
        return None
    zero_points = tuple(items(table.zeroPoint))
    if len(zero_points) == 1:  # the converter may store equal zero points once
        zero_points *= len(scales)
    # Old converters give a bias the axis of its filter.
    axis = None if len(scales) == 1 else 0 if len(shape) == 1 else table.quantizedDimension
    return Quantization(scales, zero_points, axis)


def without_blank_scale(info: TensorInfo, is_constant: bool) -> TensorInfo:
    """To LiteRT, a scale and a zero point of 0 are none at all. Weights that are all zero do have them."""
    is_weight = is_constant and info.dtype is not None and info.dtype.itemsize <= 2
    is_blank = info.quantization == Quantization((0.0,), (0,)) and not is_weight
    return replace(info, quantization=None) if is_blank else info


def write_tensor(info: TensorInfo) -> Any:
    table = schema.TensorT()
    table.name = info.name
    table.type = info.details["type"] if info.dtype is None else _TYPE_CODES[info.dtype]
    table.shape = np.array(stored_shape(info), np.int32)
    table.hasRank = info.shape is not None
    if info.shape is not None and info.static_shape is None:
        table.shapeSignature = [dim if isinstance(dim, int) else -1 for dim in info.shape]
    table.sparsity = from_plain(info.details.get("sparsity"))
    table.variantTensors = from_plain(info.details.get("variant_tensors"))
    table.quantization = from_plain(info.details.get("quantization"))
    if table.quantization is None and info.quantization is not None:
        table.quantization = schema.QuantizationParametersT()
        table.quantization.scale = np.array(info.quantization.scales, np.float32)
        table.quantization.zeroPoint = np.array(info.quantization.zero_points, np.int64)
        table.quantization.quantizedDimension = info.quantization.axis or 0
    return table


def stored_shape(info: TensorInfo) -> Shape:
    """The shape that a tensor has until the model's inputs are resized."""
    shape: Shape = info.details.get("stored_shape") or tuple(
        dim if isinstance(dim, int) else 1 for dim in info.shape or ()
    )
    return shape


def encoded_bytes(dtype: np.dtype[Any], count: int) -> int:
    return (count * _PACKED_BITS.get(dtype.name, dtype.itemsize * 8) + 7) // 8


def initial_value(info: TensorInfo) -> Weight:
    """A variable tensor starts at zero, which for int8 alone means its zero point."""
    zero = info.quantization.zero_points[0] if info.quantization and info.dtype == np.int8 else 0
    return Weight.of(np.full(stored_shape(info), zero, info.dtype))


def decode(info: TensorInfo, weight: Weight) -> Array:
    assert info.dtype is not None
    shape, data = stored_shape(info), weight.view()
    if info.dtype == STRING:
        offsets = np.frombuffer(data, np.int32, math.prod(shape) + 1, offset=4).tolist()
        return string_array([bytes(data[start:end]) for start, end in itertools.pairwise(offsets)], shape)
    if info.dtype.name in _PACKED_BITS:
        bits = _PACKED_BITS[info.dtype.name]
        fields = np.frombuffer(data, np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
        values = (fields & (1 << bits) - 1).view(info.dtype).reshape(-1)
    else:
        values = np.frombuffer(data, info.dtype, len(data) // info.dtype.itemsize)
    if "sparsity" not in info.details:
        return np.require(values[: math.prod(shape)].reshape(shape), requirements="A")
    dense = np.zeros(shape, info.dtype)
    positions = sparse_positions(info.details["sparsity"], shape)
    dense.reshape(-1)[positions] = values[: len(positions)]
    return dense


def sparse_positions(sparsity: Mapping[str, Any], shape: Shape) -> Array:
    """Where each stored value of a sparse tensor lies in the flat dense one.

    The levels form a tree over the tensor's dimensions and then its blocks', each dense or compressed.
    """
    order, levels = sparsity["traversal_order"], sparsity["dim_metadata"]
    coordinates: dict[int, Array] = {}
    count = 1
    for dimension, level in zip(order, levels, strict=True):
        if level["format"] == schema.DimensionType.DENSE:
            children = np.full(count, level["dense_size"])
            indices = np.tile(np.arange(level["dense_size"]), count)
        else:
            children = np.diff(level["array_segments"]["values"])
            indices = np.array(level["array_indices"].get("values", ()), np.int64)
        coordinates = {known: np.repeat(column, children) for known, column in coordinates.items()}
        coordinates[dimension], count = indices, len(indices)
    for block, dimension in enumerate(sparsity.get("block_map", ()), start=len(shape)):
        size = levels[order.index(block)]["dense_size"]
        coordinates[dimension] = coordinates[dimension] * size + coordinates[block]
    return np.ravel_multi_index([coordinates[dimension] for dimension in range(len(shape))], shape)
