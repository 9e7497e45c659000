"""Requests from arrays, and plain values from responses."""

import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dinfer.errors import Error, InputError, LimitError, UsageError
from dinfer.ir.graph import STRING, Array
from dinfer.ir.graph.strings import string_array
from dinfer.runtime.wire.arrays import from_buffer, to_buffer
from dinfer.runtime.wire.datatypes import CONTENTS_FIELDS, DATATYPES, DTYPES
from dinfer.runtime.wire.generated import inference_pb2
from dinfer.runtime.wire.rpc import MAX_MESSAGE_BYTES

UNLOADED = "unloaded"
"""The problem of a model that waits for a client to load it. It is Triton's word."""
DEFAULT = "default"
"""As a load's version or replicas, it leaves those to the model's files and the server's flags again."""
SEQUENCE_MODELS = "sequence_models"
"""The parameter of a response that lists, as JSON, the models that share a sequence with this one."""


def infer_request(
    model: str,
    inputs: Mapping[str, Any],
    version: int | str | None,
    outputs: Sequence[str] | None,
    priority: int = 0,
) -> inference_pb2.ModelInferRequest:
    request = inference_pb2.ModelInferRequest(model_name=model, model_version=version_text(version))
    if not hasattr(inputs, "items"):
        raise InputError(f"Inputs are a dictionary by name, not a {type(inputs).__name__}.")
    total = 0
    for name, value in inputs.items():
        if value is None:  # an optional one
            continue
        array = _as_array(name, value)
        data = to_buffer(array)
        total += len(data)
        if total > MAX_MESSAGE_BYTES:
            raise LimitError("The inputs take over 2 GiB, which one request cannot hold.")
        request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        request.raw_input_contents.append(bytes(data))
    for name in [outputs] if isinstance(outputs, str) else outputs or ():
        request.outputs.add(name=name)
    if priority:
        request.parameters["priority"].uint64_param = _positive("A priority", priority)
    return request


def set_step(request: inference_pb2.ModelInferRequest, sequence: int | str, starts: bool, ends: bool) -> None:
    parameters = request.parameters
    if isinstance(sequence, str) and sequence:
        parameters["sequence_id"].string_param = sequence
    else:
        parameters["sequence_id"].int64_param = _positive("A sequence's id, if it is no name,", sequence)
    parameters["sequence_start"].bool_param, parameters["sequence_end"].bool_param = starts, ends


def _positive(what: str, value: Any) -> int:
    if not isinstance(value, Integral) or not 0 < int(value) < 2**63:
        raise UsageError(f"{what} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def version_text(version: int | str | None) -> str:
    return "" if version is None else str(version)


def load_request(
    model: str, version: int | str | None, replicas: int | tuple[int, int] | str | None
) -> inference_pb2.RepositoryModelLoadRequest:
    request = inference_pb2.RepositoryModelLoadRequest(model_name=model)
    if version is not None:
        request.parameters["version"].string_param = str(version)
    if replicas is not None:
        counts = replicas if isinstance(replicas, tuple | list) else [replicas]
        request.parameters["replicas"].string_param = ":".join(map(str, counts))
    return request


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"The input {name!r} is not an array: {error}") from None
    if array.dtype.kind in "SUT":
        return np.asarray(value, STRING)  # from the value itself: a fixed-width type drops trailing zeros
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype not in DATATYPES:
        raise InputError(f"The input {name!r} is {array.dtype}, which the protocol cannot carry.")
    return array


def sequence_models(response: inference_pb2.ModelInferResponse) -> list[str]:
    listed = response.parameters.get(SEQUENCE_MODELS)
    return json.loads(listed.string_param) if listed else []


def streamed(reply: inference_pb2.ModelStreamInferResponse) -> inference_pb2.ModelInferResponse:
    """On a stream, an error comes with no code."""
    if reply.error_message:
        raise Error(reply.error_message)
    return reply.infer_response


def output_arrays(response: inference_pb2.ModelInferResponse) -> dict[str, Array]:
    arrays = {}
    for index, tensor in enumerate(response.outputs):
        dtype, shape = DTYPES[tensor.datatype], tuple(tensor.shape)
        if response.raw_output_contents:
            arrays[tensor.name] = from_buffer(response.raw_output_contents[index], dtype, shape).copy()
        else:  # as some other servers answer
            values = list(getattr(tensor.contents, CONTENTS_FIELDS[tensor.datatype][0]))
            arrays[tensor.name] = (
                string_array(values, shape) if dtype == STRING else np.array(values, dtype).reshape(shape)
            )
    return arrays


def metadata_dict(response: inference_pb2.ModelMetadataResponse) -> dict[str, Any]:
    inputs, outputs = (
        [
            {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            for tensor in tensors
        ]
        for tensors in (response.inputs, response.outputs)
    )
    return {
        "name": response.name,
        "versions": list(response.versions),
        "platform": response.platform,
        "inputs": inputs,
        "outputs": outputs,
    } | ({"properties": dict(response.properties)} if response.properties else {})
