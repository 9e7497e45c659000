"""Faults to inject into a backend, and the record of the calls made to it."""

import copy
import functools
import os
import random
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dinfer.backend import BackendError, Device, InputError, TransientError
from dinfer.errors import UsageError, listing

Result = TypeVar("Result")
Inputs = Callable[[], Sequence[Any]]  # not the arrays themselves, which a traceback would keep leased

STAGES = ("discovery", "support", "compile", "allocate", "memcopy", "execute", "release")
ERRORS = {"caller": InputError, "transient": TransientError, "persistent": BackendError}
_CALLS_KEPT = 20_000


class Call(NamedTuple):
    stage: str
    subject: str
    """The subgraph's name, `MODEL/PARTITION` once it is planned. A memcopy's ends in `:in` or `:out`."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    stage: str
    model: str = ""
    nth: int = 0
    rate: float | None = None
    seed: int = 0
    input_holds: float | None = None
    delay: float = 0.0
    hang: bool = False
    crash: bool = False
    error: str | Exception = ""
    message: str = ""
    corrupt: bool = False
    stub: Callable[[Callable[[], Any]], Any] | None = None

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise UsageError(f"There is no stage {self.stage!r}; there are {listing(STAGES)}.")
        if isinstance(self.error, str) and self.error and self.error not in ERRORS:
            raise UsageError(f"There is no kind of error {self.error!r}; there are {listing(ERRORS)}.")
        if self.nth < 0 or not self.delay >= 0 or not 0 <= (self.rate or 0) <= 1:
            raise UsageError("A fault's nth and delay must be 0 or more, and its rate from 0 to 1.")
        if (self.corrupt or self.input_holds is not None) and self.stage != "execute":
            raise UsageError("`corrupt` and `input_holds` belong to the stage 'execute'.")


class FaultControl(ABC):
    """What a test does with a backend's faults, be that in this process or another."""

    def add(self, stage: str, **rule: Any) -> None:
        """Adds a rule for the calls of one stage.

        Which calls: `model`, `nth` (from 1), `rate` with `seed`, `input_holds` (a value). The default is all.
        What happens: `delay` (seconds), `hang` (until `reset`), `crash`, `error` ("caller", "transient",
        "persistent" or an exception) with `message`, `corrupt`, or `stub`, which is given the real call.
        """
        try:
            checked = Rule(stage=stage, **rule)
        except TypeError as error:
            raise UsageError(f"That is not a fault: {error}.") from None
        self._add(checked)

    @abstractmethod
    def _add(self, rule: Rule) -> None: ...

    @abstractmethod
    def fake_device(
        self, name: str, feature_level: int | None = None, memory_bytes: int | None = None
    ) -> None:
        """The device refuses operator versions above its level, and cannot compile more weights than fit."""

    @abstractmethod
    def reset(self) -> None:
        """Removes every rule and fake, ends every hang, and forgets the calls."""

    @property
    @abstractmethod
    def calls(self) -> Sequence[Call]: ...


class _Armed:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._seen = 0
        self._random = random.Random(rule.seed)

    def fires(self, call: Call, inputs: Inputs) -> bool:
        rule = self.rule
        if rule.stage != call.stage or (rule.model and call.subject.rpartition("/")[0] != rule.model):
            return False
        if rule.input_holds is not None and not any(np.any(array == rule.input_holds) for array in inputs()):
            return False
        self._seen += 1
        return rule.nth in (0, self._seen) and (rule.rate is None or self._random.random() < rule.rate)


class Faults(FaultControl):
    """The faults of the backends in this process that are wrapped with it."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self.backends: list[Any] = []
        """The real backends, in the order in which they were made."""
        self._lock = threading.Lock()
        self._rules: list[_Armed] = []
        self._calls: deque[Call] = deque(maxlen=_CALLS_KEPT)
        self._was_reset = threading.Event()

    def _add(self, rule: Rule) -> None:
        with self._lock:
            self._rules.append(_Armed(rule))

    def fake_device(
        self, name: str, feature_level: int | None = None, memory_bytes: int | None = None
    ) -> None:
        self.device = Device(name, feature_level, memory_bytes)

    def reset(self) -> None:
        with self._lock:
            self._rules, self.device = [], None
            self._calls.clear()
            self._was_reset.set()
            self._was_reset = threading.Event()

    @property
    def calls(self) -> Sequence[Call]:
        with self._lock:
            return list(self._calls)

    def apply(self, call: Call, real: Callable[[], Result], inputs: Inputs = tuple) -> tuple[Result, bool]:
        """Makes a call as the rules say. Gives its result, and whether that is to be corrupted."""
        with self._lock:
            self._calls.append(call)
            fired = [armed.rule for armed in self._rules if armed.fires(call, inputs)]
            was_reset = self._was_reset
        for rule in fired:
            time.sleep(rule.delay)
            if rule.hang:
                was_reset.wait()
            if rule.crash:
                os.kill(os.getpid(), signal.SIGKILL)
            if isinstance(rule.error, Exception):
                raise copy.copy(rule.error)
            if rule.error:
                raise ERRORS[rule.error](rule.message or f"an injected {rule.error} error at {rule.stage}")
            if rule.stub is not None:
                real = functools.partial(rule.stub, real)
        return real(), any(rule.corrupt for rule in fired)
