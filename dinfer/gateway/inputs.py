"""The tensors of an inference request."""

import math

import numpy as np

from dinfer.errors import InputError, TooLargeError
from dinfer.gateway.raw_request import Blobs
from dinfer.gateway.regions import REGION, Regions
from dinfer.graph import STRING, Array, Shape, format_shape
from dinfer.graph.strings import string_array
from dinfer.runtime.signature import Signature, check_shape
from dinfer.wire.arrays import from_buffer
from dinfer.wire.datatypes import CONTENTS_FIELDS, DATATYPES, DTYPES
from dinfer.wire.generated import inference_pb2 as pb

MAX_RANK = 64  # NumPy's
# Each of these is looked at in Python, on the event loop, where every other request waits for it.
MAX_TENSORS = 4096
MAX_STRINGS = 1 << 20


def decode_inputs(
    request: pb.ModelInferRequest, raw: Blobs, signature: Signature, regions: Regions, limit: int
) -> dict[str, Array]:
    """Names, types, shapes and sizes are checked before any data is touched."""
    if len(request.inputs) > MAX_TENSORS or len(request.outputs) > MAX_TENSORS:
        raise InputError(f"A request may name at most {MAX_TENSORS} inputs, and as many outputs.")
    tensors, arrays, total, strings, blobs = request.inputs, {}, 0, 0, iter(raw)
    shared = [REGION in tensor.parameters for tensor in tensors]
    inline = shared.count(False)
    if raw and len(raw) != inline:
        raise InputError(
            f"A raw request has one blob for each input; this has {len(raw)} for {inline} inputs."
        )
    for tensor, in_region in zip(tensors, shared, strict=True):
        name, datatype, shape = tensor.name, tensor.datatype, tuple(tensor.shape[: MAX_RANK + 1])
        info = signature.input(name)
        assert info.dtype is not None  # or the model would not be served
        if datatype != DATATYPES[info.dtype]:
            raise InputError(
                f"The input {name!r} has the datatype {datatype[:40]!r}; expected {DATATYPES[info.dtype]}."
            )
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise InputError(
                f"The input {name!r} has the shape {format_shape(shape[:MAX_RANK])}, which is invalid."
            )
        check_shape(info, shape)
        window = regions.window(name, tensor.parameters) if in_region else None
        if not (count := math.prod(shape)):
            _check_empty(name, shape, limit // info.dtype.itemsize)
        if info.dtype != STRING:
            size = count * info.dtype.itemsize
        elif (strings := strings + count) <= MAX_STRINGS:
            size = count * 4  # a string takes at least its length prefix
        else:
            raise TooLargeError(f"A request may hold {MAX_STRINGS} strings; this has {strings} or more.")
        total += max(size, window.size) if window else size
        if total > limit:
            raise TooLargeError(
                f"The request's tensors take {total} bytes or more; this server's limit is {limit}."
            )
        if name in arrays:
            raise InputError(f"The input {name!r} is given twice.")
        if (raw or window) and tensor.HasField("contents") and tensor.contents.ListFields():
            raise InputError(f"The input {name!r} is raw or in shared memory, so it takes no typed contents.")
        try:
            if raw or window:
                arrays[name] = from_buffer(window.read() if window else next(blobs), info.dtype, shape)
            else:
                arrays[name] = _typed(tensor, datatype, shape)
        except ValueError as error:
            raise InputError(f"The input {name!r} has the wrong data: {error}.") from None
    return signature.check_inputs(arrays)


def _check_empty(name: str, shape: Shape, most: int) -> None:
    """Its sizes cost nothing to claim, but a sum over the empty axis would be as large as the others."""
    if math.prod(filter(None, shape)) > most:
        raise TooLargeError(
            f"The input {name!r} is empty, but the other sizes in {format_shape(shape)} "
            f"are over this server's limit of {most} values."
        )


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
