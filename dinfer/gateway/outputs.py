"""The outputs that a request asks for, and the tensors of its response."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dinfer.errors import InputError, TooLargeError
from dinfer.gateway.catalogue import Policy
from dinfer.gateway.contract import Contract, TensorSpec
from dinfer.gateway.parameters import whole_number
from dinfer.gateway.regions import REGION, Regions, Window
from dinfer.graph import STRING, Array
from dinfer.graph.strings import string_array
from dinfer.runtime.signature import Signature
from dinfer.wire.arrays import to_buffer
from dinfer.wire.datatypes import DATATYPES
from dinfer.wire.generated import inference_pb2 as pb
from dinfer.wire.rpc import MAX_MESSAGE_BYTES

MAX_CLASSES = 1 << 18
"""In one output. Each is formatted in Python, on the event loop."""


class Wanted(NamedTuple):
    name: str
    tensor: str
    """Its own name, where `name` may be an alias."""
    classes: int = 0
    window: Window | None = None
    spec: TensorSpec | None = None


def wanted_outputs(
    request: pb.ModelInferRequest, signature: Signature, contract: Contract | None, regions: Regions
) -> list[Wanted]:
    """In the request's order, or under a contract in that of their names, as from Triton."""
    tensors = signature.check_outputs([output.name for output in request.outputs])
    wanted = {name: Wanted(name, tensor) for name, tensor in tensors.items()}
    for output in request.outputs:
        if parameters := output.parameters:
            window = regions.window(output.name, parameters) if REGION in parameters else None
            classes = whole_number(parameters, "classification")
            wanted[output.name] = Wanted(output.name, tensors[output.name], classes, window)
    if contract is None:
        return list(wanted.values())
    specs = ((wanted[name], contract.outputs[tensors[name]]) for name in sorted(wanted))
    return [output._replace(tensor=spec.tensor, spec=spec) for output, spec in specs]


def encode_outputs(
    response: pb.ModelInferResponse, wanted: Sequence[Wanted], results: Mapping[str, Array], policy: Policy
) -> list[memoryview]:
    """Describes each in `response`, and gives their bytes.

    They are always raw, as Triton answers: tritonclient cannot read typed contents.
    """
    total, blobs = 0, []
    for name, tensor, classes, window, spec in wanted:
        array = spec.for_clients(results[tensor]) if spec else results[tensor]
        if classes:
            array = _classify(name, spec.info.name if spec else tensor, array, classes, policy)
        data = to_buffer(array)
        output = response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        if window is not None:
            window.write(name, data)
            output.parameters[REGION].string_param = window.region
            output.parameters["shared_memory_byte_size"].int64_param = len(data)
            data = data[:0]  # clients count on one blob for each output
        total += len(data)
        if total > MAX_MESSAGE_BYTES:
            raise TooLargeError("The outputs take over 2 GiB, which one response cannot hold; ask for less.")
        blobs.append(data)
    return blobs


def _classify(name: str, tensor: str, array: Array, count: int, policy: Policy) -> Array:
    """The best of each row, as `value:index` or `value:index:label`."""
    if array.dtype == STRING:
        raise InputError(f"The output {name!r} holds strings, so it has no best classes.")
    batched = array.ndim > (0 if policy.max_batch else 1) and policy.max_batch != 0
    rows = array.reshape(len(array), math.prod(array.shape[1:])) if batched else array.reshape(1, -1)
    count = min(count, rows.shape[1])
    if len(rows) * count > MAX_CLASSES:
        raise TooLargeError(
            f"At most {MAX_CLASSES} classes of {name!r} can be given; ask for the tensor itself."
        )
    whole = rows.dtype.kind in "iub"
    rows = rows.view(np.uint8) if rows.dtype == bool else rows if whole else rows.astype(np.float64)
    best = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    labels = next((policy.labels[key].names for key in (name, tensor) if key in policy.labels), ())
    texts = [
        f"{value if whole else format(value, 'f')}:{index}"
        + (f":{labels[index]}" if index < len(labels) else "")
        for value, index in zip(np.take_along_axis(rows, best, 1).ravel().tolist(), best.flat, strict=True)
    ]
    return string_array([text.encode() for text in texts], best.shape if batched else (count,))
