"""A request that a model makes of another."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dinfer_workers.backends.python.api.calls import Call
from dinfer_workers.backends.python.api.errors import TritonModelException
from dinfer_workers.backends.python.api.responses import InferenceResponse
from dinfer_workers.backends.python.api.tensors import Tensor, arrays_of, listed

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1


class PreferredMemory(NamedTuple):
    """Answers always come in the CPU's memory."""

    preferred_memory_type: int = TRITONSERVER_MEMORY_CPU
    preferred_device_id: int = 0


class InferenceTrace:
    """A call is part of its caller's trace, whether or not it is given this."""

    def get_context(self) -> None:
        return None


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        if not model_name or not isinstance(model_name, str):
            raise TypeError(f"An InferenceRequest needs a model_name, not {model_name!r}.")
        if isinstance(requested_output_names, str):
            raise TypeError("requested_output_names must be a list of names, not one name.")
        self._model, self._version = model_name, "" if int(model_version) < 0 else str(int(model_version))
        self._inputs = listed(inputs, "A request's inputs")
        self._outputs = list(requested_output_names)
        self._id, self._flags, self._timeout = request_id, int(flags), int(timeout)
        self._sequence = correlation_id if isinstance(correlation_id, str) else int(correlation_id)
        self._parameters = _as_json(parameters)

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._sequence

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return self._parameters or "{}"

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> Any:
        raise TritonModelException("Only a request that `execute` was given has a response sender.")

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException(
                "dinfer cannot reschedule a request. Keep its response sender, and answer from a thread."
            )

    def exec(self, decoupled: bool = False) -> InferenceResponse | Call:
        call = self._begin(decoupled, is_async=False)
        return call if decoupled else call.whole()

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """The call begins now, and not when it is awaited."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        call = self._begin(decoupled, is_async=True)
        if not decoupled:
            return call.in_background(call.whole)
        answer.set_result(call)
        return answer

    def _begin(self, decoupled: bool, is_async: bool) -> Call:
        inputs = arrays_of(self._inputs)
        if decoupled or is_async:  # the model goes on, and may change them before they have been sent
            inputs = {name: array.copy() for name, array in inputs.items()}
        parameters = self._parameters
        if self._sequence or self._timeout:
            given = json.loads(self.parameters())
            if self._sequence:
                given["sequence_id"] = self._sequence
                given["sequence_start"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
                given["sequence_end"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
            if self._timeout:
                given["timeout"] = self._timeout
            parameters = json.dumps(given)
        return Call(
            self._model,
            self._version,
            inputs,
            self._outputs,
            self._id,
            parameters,
            decoupled,
            may_block=decoupled or not is_async,
        )


def _as_json(parameters: Mapping[str, Any] | str | None) -> str:
    if not parameters:
        return ""
    values = json.loads(parameters) if isinstance(parameters, str) else parameters
    for key, value in values.items():
        if not isinstance(key, str) or not isinstance(value, bool | int | float | str):
            raise TritonModelException(
                f"The parameter {key!r} must have a name, and be a bool, a number or a string, "
                f"not {type(value).__name__}."
            )
    return json.dumps(dict(values))


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
