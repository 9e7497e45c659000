"""Backends as the planner sees them, when they may fail."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np

from dinfer.backend import Device, LayersFailed
from dinfer.errors import BackendError, Error, IncompatibleError, TokenError, UsageError, brief
from dinfer.graph import Graph
from dinfer.planner import Advisor
from dinfer.runtime.retry import with_retries

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")


class Discoverable(Advisor, Protocol):
    def device(self) -> Device: ...


class Advisors:
    """For one model. A backend that cannot be found or asked refuses every layer, and says why.

    `find` is called for every question, since the worker that answered the last one may be gone.
    """

    def __init__(self, find: Callable[[str], Discoverable], fallback: bool) -> None:
        self._find = find
        self._fallback = fallback
        self._found: dict[str, _Guarded] = {}

    def __call__(self, name: str) -> Advisor:
        if name not in self._found:
            self._found[name] = _Guarded(name, self._find, self._fallback)
        return self._found[name]

    def hand_back(self, failure: LayersFailed) -> None:
        """From now on the backend refuses the layers that it failed to compile."""
        logger.warning("%s", failure)
        failed = self._found[failure.backend].failed
        if failed.keys() >= failure.reasons.keys():  # planning again would change nothing
            raise BackendError(str(failure))
        failed.update((layer, f"it failed to compile: {reason}") for layer, reason in failure.reasons.items())


class _Guarded:
    def __init__(self, name: str, find: Callable[[str], Discoverable], fallback: bool) -> None:
        self.failed: dict[str, str] = {}
        self._name, self._fallback = name, fallback
        self._problem: str | None = None
        self._find = find
        self._ask("be found", lambda: find(name).device())

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        refusals = self._ask("say what it supports", lambda: self._find(self._name).support(subgraph))
        if self._problem is not None:
            return {layer.name: self._problem for layer in subgraph.layers}
        return {**(refusals or {}), **self.failed}

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        return self._ask("infer types", lambda: self._find(self._name).infer_dtypes(subgraph)) or {}

    def _ask(self, what: str, question: Callable[[], Answer]) -> Answer | None:
        try:
            return None if self._problem else with_retries(question)
        except (UsageError, TokenError, IncompatibleError):
            raise  # the user has to put these right
        except Exception as error:
            reason = brief(error if isinstance(error, Error) else repr(error), 400)
            if not self._fallback:
                raise BackendError(f"The backend {self._name!r} could not {what}: {reason}") from error
            logger.warning("Planning without %r, which could not %s: %s", self._name, what, reason)
            self._problem = f"it could not {what}: {reason}"
            return None
