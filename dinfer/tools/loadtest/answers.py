"""Expected answers: reading them, and judging a server's by them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from google.protobuf.message import DecodeError

from dinfer.client.messages import output_arrays
from dinfer.errors import UsageError, brief, listing
from dinfer.ir.graph import Array, TensorInfo
from dinfer.ir.tensorfiles import ReadOptions, TensorFile
from dinfer.ir.tensorfiles.shapes import counted
from dinfer.measure.verify.difference import Tolerance, difference
from dinfer.runtime.wire.generated.inference_pb2 import ModelInferResponse


@dataclass(frozen=True)
class ExpectedTensor:
    values: Array
    has_shape: bool


class ExpectedAnswer:
    def __init__(self, tensors: Mapping[str, ExpectedTensor], tolerance: Tolerance) -> None:
        self._tensors, self._tolerance = tensors, tolerance
        self._last_right: bytes | None = None

    def fault_in(self, response: bytes) -> str | None:
        """Most servers repeat themselves to the byte, and then only the first answer is parsed."""
        if response == self._last_right:
            return None
        try:
            arrays = output_arrays(ModelInferResponse.FromString(response))
        except (DecodeError, LookupError, ValueError) as error:
            return f"The answer cannot be read: {brief(error, 200)}"
        for name, expected in self._tensors.items():
            if name not in arrays:
                return f"The answer lacks the output {name!r}."
            found = difference(arrays[name] if expected.has_shape else arrays[name].ravel(), expected.values)
            if not self._tolerance.admits(found):
                return f"The output {name!r} is not as expected: {found.mismatch or f'it is off by {found}'}."
        self._last_right = response
        return None


def read_expected(
    paths: Sequence[str], outputs: Sequence[TensorInfo], input_sets: int, share_of_peak: float | None
) -> list[ExpectedAnswer]:
    """For each set of inputs there is a file for each output, or one file that names them all."""
    files = [TensorFile(path) for path in paths]
    if len(files) == input_sets and all(len(file.names) > 1 for file in files):
        files = [file for file in files for _ in outputs]
    if len(files) != input_sets * len(outputs):
        raise UsageError(
            f"--expect needs a file for each output ({listing(info.name for info in outputs)}) for "
            f"{counted(input_sets, 'set')} of inputs, but has {len(paths)}. -o picks outputs."
        )
    in_turn, tolerance = iter(files), Tolerance(share_of_peak)
    return [
        ExpectedAnswer({info.name: _read(next(in_turn), info) for info in outputs}, tolerance)
        for _ in range(input_sets)
    ]


def _read(file: TensorFile, info: TensorInfo) -> ExpectedTensor:
    """Text and raw bytes may not tell how their values divide among free dimensions."""
    if info.static_shape is None and file.format in ("text", "raw"):
        return ExpectedTensor(file.read(replace(info, shape=(None,)), ReadOptions()), has_shape=False)
    return ExpectedTensor(file.read(info, ReadOptions()), has_shape=True)
