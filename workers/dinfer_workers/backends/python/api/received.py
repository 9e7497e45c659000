"""The requests that `execute` is given, and the senders of their answers."""

from collections.abc import Mapping

from dinfer import _core
from dinfer.ir.graph import Array
from dinfer_workers.backends.python.api.context import context
from dinfer_workers.backends.python.api.errors import TritonModelException, for_client
from dinfer_workers.backends.python.api.requests import InferenceRequest
from dinfer_workers.backends.python.api.responses import InferenceResponse
from dinfer_workers.backends.python.api.tensors import arrays_of, tensors_of

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponseSender:
    def __init__(self, exchange: _core.Exchange, is_decoupled: bool) -> None:
        self.exchange = exchange
        self._is_decoupled = is_decoupled
        self._has_sent = self._is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"A response's flags must be 0 or the final one, not {flags!r}.")
        if not isinstance(response, InferenceResponse) and (response is not None or not flags):
            raise TritonModelException(
                f"`send` needs an InferenceResponse or the final flag, not {type(response).__name__}."
            )
        if self._is_closed:
            raise TritonModelException("The request has had its final response already.")
        if not self._is_decoupled and self._has_sent == (response is not None):
            raise TritonModelException("A model that is not decoupled must send exactly one response.")
        self._has_sent, self._is_closed = True, bool(flags)
        if response is None:
            self.exchange.finish(None)
        elif flags or not self._is_decoupled or response.has_error():
            self.end(response)
        else:
            self.exchange.send(arrays_of(response._tensors))

    def is_cancelled(self) -> bool:
        return self.exchange.is_cancelled

    def end(self, response: InferenceResponse) -> None:
        if response._error is None:
            self.exchange.finish(arrays_of(response._tensors))
        else:
            self.exchange.fail(for_client(response._error))


class ReceivedRequest(InferenceRequest):
    def __init__(self, exchange: _core.Exchange, is_decoupled: bool) -> None:
        self.sender = InferenceResponseSender(exchange, is_decoupled)
        self._model, self._version = context.name, ""
        self._inputs, self._outputs = tensors_of(exchange.take_inputs()), exchange.outputs
        self._id, self._sequence = exchange.id, exchange.sequence_id
        self._flags = exchange.starts | exchange.ends << 1
        self._timeout, self._parameters = exchange.timeout, exchange.parameters

    def is_cancelled(self) -> bool:
        return self.sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        return self.sender


class _Nowhere:
    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        pass

    def end(self, response: InferenceResponse) -> None:
        pass

    def is_cancelled(self) -> bool:
        return False


class IdleRequest(InferenceRequest):
    """It fills the place of a sequence's slot that has no request in a batch. Nobody gets its answer."""

    sender = _Nowhere()

    def __init__(self, inputs: Mapping[str, Array]) -> None:
        super().__init__(inputs=tensors_of(inputs), model_name=context.name)

    def get_response_sender(self) -> _Nowhere:
        return self.sender
