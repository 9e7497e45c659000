"""The tensors of an inference request and of its response."""

import math
from collections.abc import Mapping

import numpy as np

from dinfer.errors import InputError, LimitError, UnimplementedError
from dinfer.graph import STRING, Array, Shape, format_shape
from dinfer.graph.strings import string_array
from dinfer.runtime.signature import Signature, check_shape
from dinfer.wire.arrays import from_buffer, to_buffer
from dinfer.wire.datatypes import CONTENTS_FIELDS, DATATYPES, DTYPES
from dinfer.wire.generated import inference_pb2 as pb
from dinfer.wire.rpc import MAX_MESSAGE_BYTES

_MAX_RANK = 64  # NumPy's
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")


def decode_inputs(request: pb.ModelInferRequest, signature: Signature, limit: int) -> dict[str, Array]:
    """Names, types, shapes and sizes are checked before any data is touched."""
    raw = request.raw_input_contents
    arrays, total = {}, 0
    for output in request.outputs:
        _check_parameters(output.parameters)
    for index, tensor in enumerate(request.inputs):
        _check_parameters(tensor.parameters)
        name, datatype, shape = tensor.name, tensor.datatype, tuple(tensor.shape)
        info = signature.input(name)
        assert info.dtype is not None  # or the model would not be served
        if datatype != DATATYPES[info.dtype]:
            raise InputError(
                f"The input {name!r} has the datatype {datatype[:40]!r}; expected {DATATYPES[info.dtype]}."
            )
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
            raise InputError(
                f"The input {name!r} has the shape {format_shape(shape[:_MAX_RANK])}, which is invalid."
            )
        check_shape(info, shape)
        # A string takes at least its length prefix.
        total += math.prod(shape) * (4 if info.dtype == STRING else info.dtype.itemsize)
        if total > limit:
            raise LimitError(
                f"The request's tensors take {total} bytes or more; this server's limit is {limit}."
            )
        if name in arrays:
            raise InputError(f"The input {name!r} is given twice.")
        if raw and (len(raw) != len(request.inputs) or tensor.contents.ListFields()):
            raise InputError(
                f"A raw request has one blob for each input and no typed contents; "
                f"this has {len(raw)} for {len(request.inputs)} inputs."
            )
        try:
            arrays[name] = (
                from_buffer(raw[index], info.dtype, shape) if raw else _typed(tensor, datatype, shape)
            )
        except ValueError as error:
            raise InputError(f"The input {name!r} has the wrong data: {error}.") from None
    return signature.check_inputs(arrays)


def _check_parameters(parameters: Mapping[str, pb.InferParameter]) -> None:
    """Others are hints that change no answer, and clients send some unasked."""
    for key in _UNSUPPORTED_PARAMETERS:
        if key in parameters:
            raise UnimplementedError(f"This server does not support the parameter {key!r}.")


def _typed(tensor: pb.ModelInferRequest.InferInputTensor, datatype: str, shape: Shape) -> Array:
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype not in CONTENTS_FIELDS:
        if count:
            raise ValueError(f"{datatype} can travel only in raw_input_contents")
        return np.empty(shape, dtype)
    field, field_dtype = CONTENTS_FIELDS[datatype]
    values = getattr(tensor.contents, field)
    if len(values) != count:
        raise ValueError(
            f"expected {count} values in {field} for {format_shape(shape)}, but got {len(values)}"
        )
    if dtype == STRING:
        return string_array(list(values), shape)
    wide = np.array(values, field_dtype)
    array = wide.astype(dtype, copy=False)
    if array is not wide and not np.array_equal(array, wide):
        raise ValueError(f"{wide[array != wide][0]} is outside the range of {datatype}")
    return array.reshape(shape)


def encode_outputs(
    response: pb.ModelInferResponse, wanted: Mapping[str, str], results: Mapping[str, Array]
) -> None:
    """Always raw, as Triton answers: tritonclient cannot read typed contents."""
    total = 0
    for name, tensor in wanted.items():
        array = results[tensor]
        data = to_buffer(array)
        total += len(data)
        if total > MAX_MESSAGE_BYTES:
            raise LimitError("The outputs take over 2 GiB, which one response cannot hold; ask for less.")
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(bytes(data))
