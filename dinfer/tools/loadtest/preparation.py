"""Makes a test's requests, from the server's metadata and the user's files."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.errors import UsageError, listing
from dinfer.ir.graph import Shape, TensorInfo, format_shape
from dinfer.tools.loadtest.answers import read_expected
from dinfer.tools.loadtest.samples import Sample, describe_inputs, make_samples
from dinfer.tools.tensors.inputs import InputFiles
from dinfer.tools.tensors.selection import pick_tensors, served_tensors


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
) -> tuple[list[Sample], tuple[str, ...]]:
    """Also gives a description of their inputs, for the report."""
    inputs, outputs = served_tensors(metadata)
    _check_shapes(inputs, typical)
    sets = files.read(inputs, typical)
    outputs = pick_tensors("output", outputs, output_names, {})
    expected = [] if expected_files is None else read_expected(expected_files, outputs, len(sets), tolerance)
    asked_for = [info.name for info in outputs] if output_names else []
    return make_samples(model, version, sets, asked_for, expected), describe_inputs(sets)


def _check_shapes(inputs: Sequence[TensorInfo], typical: Mapping[str, Shape]) -> None:
    by_name = {info.name: info for info in inputs}
    for name, shape in typical.items():
        if name not in by_name:
            raise UsageError(f"--shape names {name!r}, but the inputs are {listing(by_name)}.")
        if not (info := by_name[name]).admits(shape):
            raise UsageError(
                f"--shape gives {format_shape(shape)} for {name!r}, which is {format_shape(info.shape)}."
            )
