"""A language model as its clients meet it: a program that makes a stream of each request."""

import json
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from dinfer import _core
from dinfer.errors import as_error
from dinfer.runtime.program import Program, Schedule
from dinfer.serving.generation import openai, triton
from dinfer.serving.generation.answering import Answering, Order
from dinfer.serving.generation.scheduler import Scheduler
from dinfer.serving.generation.totals import Totals

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language

# The core sets these parameters, for OpenAI's routes and for /generate.
_OPENAI, _WHOLE = "dinfer_openai", "dinfer_whole"


class Front(Program):
    schedule = Schedule()

    def __init__(self, name: str, language: "Future[Language]", scheduler: Scheduler, totals: Totals) -> None:
        self._name, self._language, self._scheduler, self._totals = name, language, scheduler, totals

    def execute(self, requests: list[_core.Exchange]) -> None:
        for exchange in requests:
            since = time.monotonic()
            try:
                language = self._language.result()
                stream = Answering(exchange, language, self._read(exchange, language), self._totals, since)
            except Exception as error:
                exchange.fail(as_error(error))
            else:
                self._scheduler.submit(stream)

    def close(self) -> None:
        """Any stream that is left fails at its next step."""

    def _read(self, exchange: _core.Exchange, language: "Language") -> Order:
        inputs, parameters = exchange.take_inputs(), json.loads(exchange.parameters or "{}")
        if kind := parameters.get(_OPENAI):
            body = triton.value_of(triton.TEXT_INPUT, inputs[triton.TEXT_INPUT])
            return openai.read_order(body, kind == "chat", self._name, language)
        is_whole = bool(parameters.pop(_WHOLE, False))
        return triton.read_order(inputs, parameters, is_whole, language)
