"""A request and its expected answer, as tensor files.

Clients can read why a load has failed, so no error here quotes a tensor or a file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dinfer.errors import InputError, listing
from dinfer.ir.graph import Array, TensorInfo, format_shape
from dinfer.ir.tensorfiles import ReadOptions, TensorFile
from dinfer.measure.verify.bounds import Bounds
from dinfer.measure.verify.difference import Difference, Tolerance, difference
from dinfer.runtime.signature import Signature
from dinfer.runtime.wire.arrays import dtype_name
from dinfer.serving.gateway.trials.made_up import Tensors


class Check(NamedTuple):
    inputs: TensorFile
    outputs: TensorFile
    tolerance: float | None
    """As a share of each output's peak."""

    def request(self, signature: Signature) -> Tensors:
        needed = [info for info in signature.inputs if not info.optional] or signature.inputs
        entries = _entries(self.inputs, "input", needed, signature.input_names)
        return {name: _read(self.inputs, entry, signature.input(name)) for name, entry in entries.items()}

    def verify(self, answer: Tensors, signature: Signature) -> None:
        """Only the outputs that the file has are compared. Raises an InputError."""
        infos = {info.name: info for info in signature.outputs}
        for name, entry in _entries(
            self.outputs, "output", signature.outputs, signature.output_names
        ).items():
            if (given := answer.get(name)) is None:
                raise InputError(f"The answer lacks the output {name!r}.")
            info = replace(infos[name], dtype=given.dtype, shape=given.shape)
            found = difference(given, _read(self.outputs, entry, info), info)
            allowed = Bounds(output_share_of_peak=self.tolerance).for_cut(found)
            if not allowed.admits(found):
                raise InputError(
                    f"The output {name!r} differs from {self.outputs.label}: {_in_words(found, allowed)}."
                )


def _entries(
    file: TensorFile, side: str, infos: Sequence[TensorInfo], names: Mapping[str, str]
) -> dict[str, str | None]:
    """From the model's name for each tensor to the file's."""
    if file.names and set(file.names) <= names.keys():
        return {names[entry]: entry for entry in file.names}
    if len(infos) == 1 and len(file.names) <= 1:
        return {infos[0].name: None}
    raise InputError(
        f"{file.label} must name its tensors as the model does its {side}s, "
        f"{listing(info.name for info in infos)}, but names {listing(file.names)}."
    )


def _read(file: TensorFile, entry: str | None, info: TensorInfo) -> Array:
    assert info.dtype is not None  # or the model would not be served
    try:
        return file.read(info, ReadOptions(), entry=entry)
    except InputError:
        form = f"{dtype_name(info.dtype)} {format_shape(info.shape)}"
        raise InputError(f"{info.name!r} is {form}, and what {file.label} holds does not fit that.") from None


def _in_words(found: Difference, allowed: Tolerance) -> str:
    if found.mismatch:
        return found.unquoted
    count = f"{found.differing:,} of {found.elements:,} values are off"
    if found.steps is not None and allowed.steps is not None:
        return f"{count}, by up to {found}, where {allowed.steps} is allowed"
    if found.steps is None and found.epsilon is None:
        return f"{count}, where integers and booleans must be equal"
    share = allowed.share_for(found)
    return f"{count}, by up to {found.share_of_peak:.2g} of the peak, where {share:.2g} is allowed"
