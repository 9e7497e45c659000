"""The requests that a test sends over and over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from dinfer.client.messages import infer_request
from dinfer.errors import UsageError, listing
from dinfer.ir.graph import Array, Shape, TensorInfo, format_shape
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.runtime.wire.properties import gives_many_answers
from dinfer.tools.loadtest.answers import ExpectedAnswer, read_expected
from dinfer.tools.tensors.inputs import InputFiles
from dinfer.tools.tensors.selection import pick_tensors, served_tensors

_MOST_OUTSTANDING, _MOST_OUTSTANDING_BYTES = 1000, 256 << 20


@dataclass(frozen=True)
class PreparedRequest:
    message: bytes
    """Serialized once, here."""
    expected: ExpectedAnswer | None


def prepare_requests(
    model: str,
    version: str,
    metadata: Mapping[str, Any],
    *,
    files: InputFiles,
    typical: Mapping[str, Shape],
    output_names: Sequence[str] | None,
    expected_files: Sequence[str] | None,
    tolerance: float | None,
) -> tuple[list[PreparedRequest], tuple[str, ...]]:
    """Also gives a description of their inputs, for the report."""
    if gives_many_answers(metadata):
        raise UsageError(
            f"{model!r} is decoupled, but a load test times one answer to each request. "
            "`perf_analyzer --streaming` can time it."
        )
    inputs, outputs = served_tensors(metadata)
    _check_shapes(inputs, typical)
    sets = files.read(inputs, typical)
    outputs = pick_tensors("output", outputs, output_names, {})
    expected = [] if expected_files is None else read_expected(expected_files, outputs, len(sets), tolerance)
    asked_for = [info.name for info in outputs] if output_names else []
    requests = [
        PreparedRequest(infer_request(model, arrays, version, asked_for).SerializeToString(), answer)
        for arrays, answer in zip_longest(sets, expected)
    ]
    return requests, _describe_inputs(sets)


def _check_shapes(inputs: Sequence[TensorInfo], typical: Mapping[str, Shape]) -> None:
    by_name = {info.name: info for info in inputs}
    for name, shape in typical.items():
        if name not in by_name:
            raise UsageError(f"--shape names {name!r}, but the inputs are {listing(by_name)}.")
        if not (info := by_name[name]).admits(shape):
            raise UsageError(
                f"--shape gives {format_shape(shape)} for {name!r}, which is {format_shape(info.shape)}."
            )


def _describe_inputs(input_sets: Sequence[Mapping[str, Array]]) -> tuple[str, ...]:
    described = {
        f"{name} {DATATYPES[array.dtype]} {format_shape(array.shape)}"
        for inputs in input_sets
        for name, array in inputs.items()
    }
    return tuple(sorted(described))


def usual_max_outstanding(requests: Sequence[PreparedRequest]) -> int:
    """gRPC holds a copy of each request that is under way."""
    largest = max(1, *(len(request.message) for request in requests))
    return max(1, min(_MOST_OUTSTANDING, _MOST_OUTSTANDING_BYTES // largest))
