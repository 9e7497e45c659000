"""A call to another model, whose answer is read as responses."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from dinfer.errors import Error, UnavailableError
from dinfer.ir.graph import Array
from dinfer_workers.backends.python.api.context import context
from dinfer_workers.backends.python.api.errors import for_model
from dinfer_workers.backends.python.api.responses import InferenceResponse
from dinfer_workers.backends.python.api.tensors import tensors_of

Result = TypeVar("Result")

# Threads are made as they are needed. One call may wait for another, so a small pool could deadlock.
_waiters = ThreadPoolExecutor(4096, "dinfer-call")


class Call:
    """It is under way from the start. A failure is its last response, and is never raised."""

    def __init__(
        self,
        model: str,
        version: str,
        inputs: dict[str, Array],
        outputs: Sequence[str],
        request_id: str,
        parameters: str,
        takes_parts: bool,
        may_block: bool,
    ) -> None:
        self._call = self._refusal = None
        if may_block and context.loop is not None and asyncio._get_running_loop() is context.loop:
            context.blocking_calls.add(self)
        try:
            if not (callers := context.callers()):
                raise UnavailableError(
                    f"{context.name!r} can call {model!r} only while it has a request to answer."
                )
            self._call = context.begin_call(
                callers, model, version, inputs, outputs, request_id, parameters, takes_parts
            )
        except Error as error:
            self._refusal = InferenceResponse(error=for_model(error))

    def whole(self) -> InferenceResponse:
        return self._next() or InferenceResponse()

    def cancel(self) -> None:
        if call := self._call:
            call.cancel()

    def in_background(self, read: Callable[[], Result]) -> asyncio.Future[Result]:
        waiting = asyncio.get_running_loop().run_in_executor(_waiters, read)
        waiting.add_done_callback(lambda done: self.cancel() if done.cancelled() else None)
        return waiting

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if response := self._next():
            return response
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> InferenceResponse:
        if response := await self.in_background(self._next):
            return response
        raise StopAsyncIteration

    def _next(self) -> InferenceResponse | None:
        if (call := self._call) is None:
            refusal, self._refusal = self._refusal, None
            return refusal
        try:
            if (outputs := call.next()) is not None:
                return InferenceResponse(tensors_of(outputs))
            last = None
        except Error as error:
            last = InferenceResponse(error=for_model(error))
        self._call = None
        context.blocking_calls.discard(self)
        return last
