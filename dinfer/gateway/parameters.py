"""The parameters of a request. Unknown ones change no answer, and clients send some unasked."""

from collections.abc import Mapping
from typing import NamedTuple

from dinfer.errors import InputError
from dinfer.wire.generated.inference_pb2 import InferParameter

Parameters = Mapping[str, InferParameter]

_LONGEST_SEQUENCE_ID = 256


class Step(NamedTuple):
    """A request's place in a sequence."""

    id: int | str
    starts: bool
    ends: bool


def whole_number(parameters: Parameters, key: str) -> int:
    """0 if it is absent."""
    if key not in parameters:
        return 0
    parameter = parameters[key]
    if (
        parameter.WhichOneof("parameter_choice") not in ("int64_param", "uint64_param")
        or parameter.int64_param < 0
    ):
        raise InputError(f"The parameter {key!r} must be a whole number of 0 or more.")
    return parameter.int64_param or parameter.uint64_param


def flag(parameters: Parameters, key: str) -> bool:
    if key in parameters and not parameters[key].HasField("bool_param"):
        raise InputError(f"The parameter {key!r} must be true or false.")
    return key in parameters and parameters[key].bool_param


def step_of(parameters: Parameters) -> Step | None:
    named = "sequence_id" in parameters and parameters["sequence_id"].HasField("string_param")
    key: int | str = (
        parameters["sequence_id"].string_param if named else whole_number(parameters, "sequence_id")
    )
    starts, ends = flag(parameters, "sequence_start"), flag(parameters, "sequence_end")
    if len(str(key)) > _LONGEST_SEQUENCE_ID:
        raise InputError(f"A sequence_id may have at most {_LONGEST_SEQUENCE_ID} characters.")
    if not key and (starts or ends):
        raise InputError(
            "sequence_start and sequence_end need a sequence_id other than 0 or an empty string."
        )
    return Step(key, starts, ends) if key else None
