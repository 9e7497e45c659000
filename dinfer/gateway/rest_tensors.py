"""An inference over REST, as JSON with or without binary tensors, to and from the protocol's messages."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import numpy as np

from dinfer.errors import InputError, TooLargeError
from dinfer.gateway.inputs import MAX_RANK, MAX_TENSORS
from dinfer.gateway.regions import REGION
from dinfer.gateway.reply import Reply
from dinfer.graph import STRING, format_shape
from dinfer.graph.strings import string_array
from dinfer.wire.arrays import from_buffer, to_buffer
from dinfer.wire.datatypes import DTYPES
from dinfer.wire.generated import inference_pb2 as pb

Value = TypeVar("Value")

# JSON is parsed and written on the event loop, where every other request waits for it.
MAX_JSON_BYTES = 64 << 20
MAX_JSON_VALUES = 8 << 20

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_INT64, _UINT64 = range(-(2**63), 2**63), range(2**63, 2**64)


def parse_object(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_JSON_BYTES:
        raise TooLargeError(
            f"JSON may take {MAX_JSON_BYTES} bytes, not {len(text)}; send tensors as binary data."
        )
    if len(text) > MAX_JSON_VALUES and sum(map(text.count, b",[{")) > MAX_JSON_VALUES:
        raise TooLargeError(f"JSON may hold {MAX_JSON_VALUES} values; send tensors as binary data.")
    try:
        return expect(json.loads(text), dict, "The body")
    except RecursionError:
        raise InputError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def expect(value: Any, kind: type[Value], what: str) -> Value:
    if type(value) is not kind:
        raise InputError(f"{what} must be {_KINDS[kind]}.")
    if isinstance(value, list | dict) and len(value) > MAX_TENSORS:
        raise InputError(f"{what} may have at most {MAX_TENSORS} entries.")
    if isinstance(value, str) and not value.isascii() and value != value.encode(errors="replace").decode():
        raise InputError(f"{what} is not valid Unicode.")
    return value


def decode_request(
    body: bytes, json_length: int, any_nesting: bool = False
) -> tuple[pb.ModelInferRequest, Callable[[str], bool]]:
    """Also gives whether an output is wanted as binary data."""
    head = parse_object(body[:json_length])
    request = pb.ModelInferRequest(id=expect(head.get("id") or "", str, "The id"))
    all_binary = _set_parameters(request.parameters, head).get("binary_data_output") is True
    offset = json_length
    for entry in expect(head.get("inputs"), list, "'inputs'"):
        name = expect(expect(entry, dict, "An input").get("name"), str, "An input's name")
        what = f"the input {name[:200]!r}"
        shape = expect(entry.get("shape"), list, f"The shape of {what}")
        if len(shape) > MAX_RANK or not all(type(size) is int and 0 <= size < _INT64.stop for size in shape):
            raise InputError(f"The shape of {what} must be up to {MAX_RANK} whole numbers of 0 or more.")
        datatype = expect(entry.get("datatype"), str, f"The datatype of {what}")
        parameters = _set_parameters(
            request.inputs.add(name=name, datatype=datatype, shape=shape).parameters, entry
        )
        if ("data" in entry) + ("binary_data_size" in parameters) + (REGION in parameters) != 1:
            raise InputError(f"Exactly one of data, binary_data_size and {REGION} must be given for {what}.")
        if "data" in entry:
            data = _flattened(entry["data"]) if any_nesting else entry["data"]
            request.raw_input_contents.append(_pack(data, datatype, tuple(shape), what))
        elif REGION not in parameters:
            size = expect(parameters["binary_data_size"], int, f"The binary_data_size of {what}")
            if not 0 <= size <= len(body) - offset:
                raise InputError(f"The body has {len(body) - offset} bytes left for {what}, not {size}.")
            request.raw_input_contents.append(body[offset : (offset := offset + size)])
    if offset != len(body):
        raise InputError(f"The body has {len(body) - offset} bytes that belong to no input.")
    binary = {}
    for entry in expect(head.get("outputs") or [], list, "'outputs'"):
        name = expect(expect(entry, dict, "An output").get("name"), str, "An output's name")
        choice = _set_parameters(request.outputs.add(name=name).parameters, entry).get(
            "binary_data", all_binary
        )
        binary[name] = expect(choice, bool, "binary_data")
    return request, lambda output: binary.get(output, all_binary)


def decode_raw_request(body: bytes, config: pb.ModelConfig) -> pb.ModelInferRequest:
    """A body with no JSON is the model's one input: one row of it, if the model takes batches."""
    inputs = [each for each in config.input if not each.optional] or config.input
    if len(inputs) != 1 or (dims := list(inputs[0].dims)).count(-1) > 1:
        raise InputError(
            f"A body with no JSON suits only a model that has one input with at most one free size, "
            f"and {config.name!r} has not."
        )
    datatype = pb.DataType.Name(inputs[0].data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
    if datatype == "BYTES":  # it is one string, such as an image's file
        body, free = bytes(to_buffer(string_array([body], ()))), 1
    else:
        free = len(body) // (abs(math.prod(dims)) * DTYPES[datatype].itemsize or 1)
    shape = [1] * bool(config.max_batch_size) + [free if dim == -1 else dim for dim in dims]
    request = pb.ModelInferRequest(raw_input_contents=[body])
    request.inputs.add(name=inputs[0].name, datatype=datatype, shape=shape)
    return request


def encode_response(reply: Reply, is_binary: Callable[[str], bool]) -> tuple[bytes, list[memoryview]]:
    """The JSON, and the blobs that follow it."""
    response, outputs, blobs, values = reply.response, [], [], 0
    for tensor, data in zip(response.outputs, reply.blobs, strict=True):
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
        }
        outputs.append(entry)
        if tensor.parameters:  # it is in shared memory. Triton's C++ client takes parameters to mean a blob.
            continue
        if is_binary(tensor.name):
            entry["parameters"] = {"binary_data_size": len(data)}
            blobs.append(data)
        elif (values := values + math.prod(tensor.shape)) > MAX_JSON_VALUES:
            raise TooLargeError(
                f"JSON may hold {MAX_JSON_VALUES} values; ask for {tensor.name!r} as binary data."
            )
        else:
            entry["data"] = _unpack(tensor, data)
    head = {"model_name": response.model_name, "model_version": response.model_version, "outputs": outputs}
    return json.dumps({"id": reply.id, **head} if reply.id else head, separators=(",", ":")).encode(), blobs


def _set_parameters(
    target: MutableMapping[str, pb.InferParameter], entry: Mapping[str, Any]
) -> dict[str, Any]:
    parameters = expect(entry.get("parameters") or {}, dict, "'parameters'")
    for key, value in parameters.items():
        what = f"The parameter {expect(key, str, 'A key')[:200]!r}"
        field = _PARAMETER_FIELDS.get(type(value))
        if field == "int64_param" and value not in _INT64:
            field = "uint64_param" if value in _UINT64 else None
        if field is None:
            raise InputError(f"{what} must be a string, a 64-bit number, true or false.")
        setattr(target[key], field, expect(value, str, what) if field == "string_param" else value)
    return parameters


def _flattened(data: Any) -> Any:
    """Triton takes values in their order, however they are nested."""
    if type(data) is not list:
        return data
    flat: list[Any] = []
    pending = [data]
    while pending:
        if type(item := pending.pop()) is not list:
            flat.append(item)
        elif list in map(type, item):
            pending += reversed(item)
        else:
            flat += item
    return flat


def _pack(data: Any, datatype: str, shape: tuple[int, ...], what: str) -> bytes:
    """`data` is flat, or nested as the shape is."""
    if datatype not in DTYPES:
        raise InputError(f"The datatype {datatype[:40]!r} of {what} is none of {', '.join(DTYPES)}.")
    dtype, values = DTYPES[datatype], data if type(data) is list else [data]
    for size in shape[1:] if values and type(values[0]) is list else ():
        if set(map(type, values)) - {list} or set(map(len, values)) - {size}:
            raise InputError(f"The data of {what} is neither flat nor nested as {format_shape(shape)} is.")
        values = list(itertools.chain.from_iterable(values))
    if len(values) != math.prod(shape):
        raise InputError(
            f"{format_shape(shape)} takes {math.prod(shape)} values, but {what} has {len(values)}."
        )
    allowed: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}
    if wrong := set(map(type, values)) - allowed.get(dtype.kind, {int, float}):
        value = next(value for value in values if type(value) in wrong)
        example = _KINDS[type(value)] if isinstance(value, list | dict) else json.dumps(value)
        raise InputError(f"The data of {what} holds {example[:40]}, which is no {datatype} value.")
    try:
        if dtype == STRING:
            return bytes(to_buffer(string_array([value.encode() for value in values], shape)))
        with np.errstate(over="raise"):
            return np.array(values, dtype if dtype.kind in "biu" else np.float64).astype(dtype).tobytes()
    except (ArithmeticError, ValueError):
        raise InputError(f"The data of {what} holds a value that {datatype} cannot.") from None


def _unpack(tensor: pb.ModelInferResponse.InferOutputTensor, data: memoryview) -> list[Any]:
    values: list[Any] = from_buffer(data, DTYPES[tensor.datatype], tensor.shape).ravel().tolist()
    try:
        return [value.decode() for value in values] if tensor.datatype == "BYTES" else values
    except UnicodeDecodeError:
        raise InputError(
            f"The output {tensor.name!r} is not UTF-8 text; ask for it as binary data."
        ) from None
