"""An instance of a Python model, in this process."""

import asyncio
import inspect
import json
import os
import weakref
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from dinfer import _core
from dinfer.errors import BackendError, brief
from dinfer.runtime.program import Program
from dinfer_workers.backends.python.api import log, metrics
from dinfer_workers.backends.python.api.config import using_decoupled_model_transaction_policy
from dinfer_workers.backends.python.api.context import batch, context
from dinfer_workers.backends.python.api.received import IdleRequest, ReceivedRequest
from dinfer_workers.backends.python.api.requests import InferenceRequest
from dinfer_workers.backends.python.api.responses import InferenceResponse
from dinfer_workers.backends.python.folder import Model
from dinfer_workers.backends.python.loading import described, load
from dinfer_workers.backends.python.scheduling import idle_inputs, places_by_slot, schedule_of
from dinfer_workers.backends.python.threads import ModelThread, start_loop


class _WrongReturn(Exception):
    """`execute` has not given a response for each request."""


class Instance(Program):
    """A process can only ever have one."""

    def __init__(self, model: Model, on_close: Callable[[], None]) -> None:
        self._name, self._on_close = model.name, on_close
        context.name, context.folder = model.name, os.path.join(model.folder, model.version)
        log.start(model.name)
        self.model_thread = ModelThread()
        try:
            self._model, self._config = self.model_thread.call(load, model)
            self.config, self.schedule = json.dumps(self._config), schedule_of(self._config)
        except BaseException:
            self.model_thread.stop()
            raise
        self._is_decoupled = using_decoupled_model_transaction_policy(self._config)
        self._places_by_slot = places_by_slot(self._config)

    def lend_thread(self) -> None:
        """The core then calls `execute` on the model's thread, with no other thread in between."""
        self.thread = self.model_thread.call(_core.ProgramThread)
        self.model_thread.begin(self.thread.serve)

    def execute(self, requests: list[_core.Exchange]) -> None:
        received = [ReceivedRequest(exchange, self._is_decoupled) for exchange in requests]
        given = self._placed(received) if self._places_by_slot else received
        context.running[id(requests)] = requests
        token = batch.set(requests)
        try:
            returned = self._model.execute(list(given))  # it may change its list
            if type(returned) is not list and inspect.isawaitable(returned):
                self._run_async(self._await(returned, given, requests), requests[0].leads_back)
                return
            self._answer(given, returned)
        except BaseException as problem:
            self._fail(requests, problem)
        finally:
            batch.reset(token)
        context.running.pop(id(requests), None)

    def metrics(self) -> list[dict[str, Any]]:
        return metrics.read_all()

    def close(self) -> None:
        if self.thread:
            self.thread.stop()
        try:
            if hasattr(self._model, "finalize"):
                self.model_thread.call(self._model.finalize)
        except BaseException:
            log.logger.exception("It failed in finalize.")
        self.model_thread.stop()
        if context.loop:
            context.loop.call_soon_threadsafe(context.loop.stop)
        self._on_close()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        context.loop = start_loop()
        return context.loop

    def _run_async(self, coroutine: Any, leads_back: bool) -> None:
        if leads_back and context.blocking_calls:  # the loop may be waiting for this very request
            asyncio.run(coroutine)
            return
        running = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        if not self._is_decoupled:
            running.result()

    async def _await(
        self, returned: Awaitable[Any], requests: list[Any], exchanges: list[_core.Exchange]
    ) -> None:
        try:
            self._answer(requests, await returned)
        except BaseException as problem:
            self._fail(exchanges, problem)
        context.running.pop(id(exchanges), None)

    def _placed(self, received: list[ReceivedRequest]) -> list[Any]:
        by_slot: dict[int, InferenceRequest] = {each.sender.exchange.slot: each for each in received}
        like = {tensor.name(): tensor.as_numpy() for tensor in received[0].inputs()}
        return [
            by_slot.get(slot) or IdleRequest(idle_inputs(self._config, like))
            for slot in range(max(by_slot) + 1)
        ]

    def _answer(self, requests: list[Any], responses: Any) -> None:
        if responses is None:
            responses = [None] * len(requests)
        elif not isinstance(responses, list | tuple):
            raise _WrongReturn(f"must return a list of responses, not {type(responses).__name__}")
        elif len(responses) != len(requests):
            raise _WrongReturn(f"returned {len(responses)} responses for {len(requests)} requests")
        for request, response in zip(requests, responses, strict=True):
            if isinstance(response, InferenceResponse):
                request.sender.end(response)
            elif response is not None:
                raise _WrongReturn(f"must return an InferenceResponse, not {type(response).__name__}")
            elif isinstance(request, ReceivedRequest) and not request.sender.exchange.has_ended:
                self._leave_open(request)

    def _leave_open(self, request: ReceivedRequest) -> None:
        """The model may answer it for as long as it keeps the request or its sender."""
        context.add_open(request.sender)
        dropped = BackendError(
            f"The Python model {self._name!r} let go of the request without its last response. `execute` "
            "must return one, or a sender must send TRITONSERVER_RESPONSE_COMPLETE_FINAL."
        )
        weakref.finalize(request.sender, request.sender.exchange.fail, dropped)

    def _fail(self, exchanges: list[_core.Exchange], problem: BaseException) -> None:
        if isinstance(problem, _WrongReturn):
            text = f"`execute` of the Python model {self._name!r} {problem}."
            log.logger.error("%s", text)
        else:
            text = f"The Python model {self._name!r} failed in execute: {described(problem)}"
            log.logger.error("It failed in execute.", exc_info=problem)
        for exchange in exchanges:
            exchange.fail(BackendError(brief(text)))
