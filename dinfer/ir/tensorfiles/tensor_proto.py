"""ONNX's .pb files: one serialized TensorProto, as in a model's test data."""

from typing import IO

from dinfer.errors import brief
from dinfer.ir.graph import Array
from dinfer.ir.graph.strings import map_to_bytes, string_array
from dinfer.ir.tensorfiles.values import BadFile


def read_pb(data: bytes) -> dict[str, Array]:
    from onnx import TensorProto, numpy_helper

    try:
        proto = TensorProto.FromString(data)
        if proto.data_location == TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        if min(proto.dims, default=0) < 0:
            raise ValueError("a dimension is negative")
        if proto.data_type == TensorProto.STRING:
            return {proto.name: string_array(list(proto.string_data), tuple(proto.dims))}
        return {proto.name: numpy_helper.to_array(proto)}
    except Exception as error:
        raise BadFile(f"is not an ONNX tensor, or is damaged: {brief(error, 200)}") from error


def write_pb(file: IO[bytes], name: str, array: Array) -> None:
    from onnx import numpy_helper

    proto = numpy_helper.from_array(map_to_bytes(array) if array.dtype.hasobject else array, name)
    file.write(proto.SerializeToString())
