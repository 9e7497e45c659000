"""ONNX's types and tensors, to and from dinfer's."""

import math
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from dinfer.errors import ModelError
from dinfer.ir.dialects.onnx.external import ExternalData
from dinfer.ir.graph import STRING, Array, Dim, TensorInfo, Weight
from dinfer.ir.graph.strings import map_to_text, pack_strings, string_array, unpack_strings

MAX_DENSIFIED_BYTES = 1 << 31
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8, as some exporters on Windows write them."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def to_dtype(element_type: int) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ModelError(f"element type {element_type} is unknown") from None


def to_element_type(dtype: np.dtype[Any] | None) -> int:
    return TensorProto.UNDEFINED if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)


def read_type(name: str, proto: TypeProto) -> TensorInfo:
    kind = proto.WhichOneof("value")
    if kind is None:
        return TensorInfo(name)
    if kind != "tensor_type":
        return TensorInfo(name, details={"type": proto.SerializeToString()})
    tensor = proto.tensor_type
    dims: list[Dim] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
    dtype = to_dtype(tensor.elem_type) if tensor.elem_type else None
    return TensorInfo(name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def write_type(info: TensorInfo) -> ValueInfoProto:
    if "type" in info.details:
        return helper.make_value_info(info.name, TypeProto.FromString(info.details["type"]))
    if info.dtype is None:
        return ValueInfoProto(name=info.name)
    return helper.make_tensor_value_info(info.name, to_element_type(info.dtype), info.shape)


def read_tensor(name: str, proto: TensorProto, external: ExternalData) -> tuple[TensorInfo, Weight]:
    """A constant. Its weight holds what `raw_data` would, or for strings their packed form."""
    dtype, shape = to_dtype(proto.data_type), tuple(proto.dims)
    if min(shape, default=0) < 0:
        raise ModelError(f"the constant {name!r} has the shape {list(shape)}")
    info = TensorInfo(name, dtype, shape)
    if dtype == STRING:
        return info, Weight.of(pack_strings(string_array(list(proto.string_data), shape)))
    expected = (math.prod(shape) * _bits(dtype) + 7) // 8
    if proto.data_location == TensorProto.EXTERNAL:
        weight = external.weight(proto, expected)
    elif proto.HasField("raw_data"):
        weight = Weight.of(proto.raw_data)
    else:
        try:
            weight = Weight.of(numpy_helper.from_array(numpy_helper.to_array(proto)).raw_data)
        except ValueError:
            raise ModelError(f"the values of the constant {name!r} do not fit {list(shape)}") from None
    if weight.length != expected:
        raise ModelError(
            f"the constant {name!r} has {weight.length} bytes, but {dtype} {list(shape)} takes {expected}"
        )
    return info, weight


def read_sparse_tensor(
    name: str, proto: SparseTensorProto, external: ExternalData
) -> tuple[TensorInfo, Weight]:
    """A sparse constant, made dense: ONNX's operators take no sparse operands."""
    values = decode(*read_tensor(name, proto.values, external))
    indices = decode(*read_tensor(name, proto.indices, external))
    shape = tuple(proto.dims)
    if math.prod(shape) * values.itemsize > MAX_DENSIFIED_BYTES:
        raise ModelError(f"the sparse constant {name!r} would be over the limit of 2 GiB when dense")
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = (
        values
    )
    return TensorInfo(name, dense.dtype, shape), Weight.of(numpy_helper.from_array(dense).raw_data)


def write_tensor(info: TensorInfo, weight: Weight, location: tuple[str, int] | None = None) -> TensorProto:
    """An initializer: with its data, or referring to a file and an offset."""
    proto = TensorProto(name=info.name, data_type=to_element_type(info.dtype), dims=info.static_shape)
    if info.dtype == STRING:
        if weight.source is not None:
            proto.string_data.extend(unpack_strings(weight.view(), tuple(proto.dims)).flat)
        else:
            proto.string_data.extend([b""] * math.prod(proto.dims))
    elif location is None:
        proto.raw_data = bytes(weight.view())
    else:
        proto.data_location = TensorProto.EXTERNAL
        for key, value in (("location", location[0]), ("offset", location[1]), ("length", weight.length)):
            proto.external_data.add(key=key, value=str(value))
    return proto


def decode(info: TensorInfo, weight: Weight) -> Array:
    assert info.dtype is not None
    assert info.static_shape is not None
    if info.dtype == STRING:
        return map_to_text(string_array(list(write_tensor(info, weight).string_data), info.static_shape))
    if _bits(info.dtype) < 8:
        return numpy_helper.to_array(write_tensor(info, weight))
    array = np.frombuffer(weight.view(), info.dtype).reshape(info.static_shape)
    return array if array.flags.aligned else array.copy()


def _bits(dtype: np.dtype[Any]) -> int:
    return _PACKED_BITS.get(dtype.name.partition("_")[0], dtype.itemsize * 8)
