"""An answer, or one part of it."""

from collections.abc import Iterable, Mapping
from typing import Any

from dinfer_workers.backends.python.api.errors import TritonError, TritonModelException
from dinfer_workers.backends.python.api.tensors import Tensor, listed


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        if parameters:
            raise TritonModelException("dinfer cannot send a response's parameters. Use an output for them.")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._tensors = [] if error is not None else listed(output_tensors, "A response's outputs")

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> dict[str, Any]:
        return {}


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response.output_tensors():
        if tensor.name() == name:
            return tensor
    return None
