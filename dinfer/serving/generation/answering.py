"""Sends a stream's text to its client, in the form of its protocol, and never waits for a slow one."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dinfer import _core
from dinfer.errors import Error
from dinfer.ir.graph import Array
from dinfer.serving.generation.settings import Settings
from dinfer.serving.generation.text import Ending, TextStream
from dinfer.serving.generation.totals import Totals

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language

Answer = dict[str, Array]


class Form(ABC):
    """How one request's answers are written."""

    streams: bool

    @abstractmethod
    def part(self, text: str) -> Answer: ...

    @abstractmethod
    def last(self, text: str, ending: Ending) -> list[Answer]:
        """With the text that no part has had. Unless it streams, there is just one."""


class Order(NamedTuple):
    prompt: list[int]
    settings: Settings
    form: Form


def as_tensor(text: str) -> Array:
    return np.array([text.encode()], object)


class Answering(TextStream):
    def __init__(
        self, exchange: _core.Exchange, language: "Language", order: Order, totals: Totals, since: float
    ) -> None:
        super().__init__(language, order.prompt, order.settings)
        self._exchange, self._form, self._totals, self._since = exchange, order.form, totals, since
        self._unsent = ""
        self._first_at: float | None = None

    def is_cancelled(self) -> bool:
        return self._exchange.is_cancelled

    def write(self, text: str) -> None:
        self._totals.add_token()
        if self._first_at is None:
            self._first_at = time.monotonic()
            self._totals.add_first_token(self.prompt_length, self._first_at - self._since)
        self._unsent += text
        if self._unsent and self._form.streams and self._exchange.has_room:
            self._exchange.send(self._form.part(self._unsent))
            self._unsent = ""

    def finish(self, text: str, ending: Ending) -> None:
        if self._first_at is not None and ending.generated_tokens > 1:
            self._totals.add_pace((ending.generated_tokens - 1) / (time.monotonic() - self._first_at))
        self._close(deque(self._form.last(self._unsent + text, ending)))

    def fail(self, error: Error) -> None:
        parts = [self._form.part(self._unsent)] if self._unsent and self._form.streams else []
        self._close(deque([*parts, error]))

    def _close(self, rest: deque[Answer | Error], may_wait: bool = False) -> None:
        """A slow reader is left to a thread of its own, so it holds neither a cache nor other streams."""
        while rest:
            if not (may_wait or self._exchange.has_room):
                threading.Thread(
                    target=self._close, args=(rest, True), name="dinfer-reader", daemon=False
                ).start()
                return
            if isinstance(each := rest.popleft(), Error):
                self._exchange.fail(each)
            elif rest:
                self._exchange.send(each)
            else:
                self._exchange.finish(each)
