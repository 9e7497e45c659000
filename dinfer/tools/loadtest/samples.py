"""The requests that a test sends over and over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from dinfer.client.messages import infer_request
from dinfer.ir.graph import Array, format_shape
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.tools.loadtest.answers import ExpectedAnswer

_MOST_OUTSTANDING, _MOST_OUTSTANDING_BYTES = 1000, 256 << 20


@dataclass(frozen=True)
class Sample:
    request: bytes
    """Serialized once, here."""
    expected: ExpectedAnswer | None


def make_samples(
    model: str,
    version: str,
    input_sets: Sequence[Mapping[str, Array]],
    outputs: Sequence[str],
    expected: Sequence[ExpectedAnswer],
) -> list[Sample]:
    return [
        Sample(infer_request(model, inputs, version, outputs).SerializeToString(), answer)
        for inputs, answer in zip_longest(input_sets, expected)
    ]


def describe_inputs(input_sets: Sequence[Mapping[str, Array]]) -> tuple[str, ...]:
    described = {
        f"{name} {DATATYPES[array.dtype]} {format_shape(array.shape)}"
        for inputs in input_sets
        for name, array in inputs.items()
    }
    return tuple(sorted(described))


def usual_max_outstanding(samples: Sequence[Sample]) -> int:
    """gRPC holds a copy of each request that is under way."""
    largest = max(1, *(len(sample.request) for sample in samples))
    return max(1, min(_MOST_OUTSTANDING, _MOST_OUTSTANDING_BYTES // largest))
