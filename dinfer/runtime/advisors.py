"""Backends as the planner sees them, when they may fail."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from dinfer.backend import Device, LayersFailed
from dinfer.compiler.planner import Advisor
from dinfer.errors import BackendError, Error, IncompatibleError, TokenError, UsageError, brief
from dinfer.ir.graph import Graph
from dinfer.runtime.retry import with_retries

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")


class BackendAbsent(BackendError):
    """It failed before it had seen any layer."""


class Advisors:
    """For one model. A backend that cannot be found or asked refuses every layer, and says why.

    `find` is called for every question, since the worker that answered the last one may be gone.
    """

    def __init__(self, find: Callable[[str], Advisor], fallback: bool) -> None:
        self._find = find
        self._fallback = fallback
        self._found: dict[str, _Guarded] = {}
        self.may_be_absent: set[str] = set()
        """Those that nobody asked for by name, so that their absence is neither an error nor a warning."""

    def __call__(self, name: str) -> "_Guarded":
        if name not in self._found:
            self._found[name] = _Guarded(name, self._find, self._fallback, name in self.may_be_absent)
        return self._found[name]

    def is_present(self, name: str) -> bool:
        """Whether it has been asked, and has answered."""
        return name in self._found and self._found[name].problem is None

    def hand_back(self, failure: LayersFailed) -> None:
        """From now on the backend refuses the layers that it failed to compile."""
        logger.warning("%s", failure)
        failed = self._found[failure.backend].failed
        if failed.keys() >= failure.reasons.keys():  # planning again would change nothing
            raise BackendError(str(failure))
        failed.update((layer, f"it failed to compile: {reason}") for layer, reason in failure.reasons.items())


class _Guarded:
    def __init__(self, name: str, find: Callable[[str], Advisor], fallback: bool, optional: bool) -> None:
        self.failed: dict[str, str] = {}
        self._name, self._fallback, self._optional = name, fallback, optional
        self.problem: str | None = None
        self._find = find
        self._device = self._ask("be used", lambda: find(name).device(), BackendAbsent) or Device("absent")

    def device(self) -> Device:
        return self._device

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        refusals = self._ask("say what it supports", lambda: self._find(self._name).support(subgraph))
        if self.problem is not None:
            return {layer.name: self.problem for layer in subgraph.layers}
        return {**(refusals or {}), **self.failed}

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        return self._ask("infer types", lambda: self._find(self._name).infer_dtypes(subgraph)) or {}

    def _ask(
        self, what: str, question: Callable[[], Answer], failure: type[Error] = BackendError
    ) -> Answer | None:
        try:
            return None if self.problem else with_retries(question)
        except (UsageError, TokenError, IncompatibleError):
            raise  # the user has to put these right
        except Exception as error:
            reason = brief(error if isinstance(error, Error) else repr(error), 400)
            if not self._fallback and not self._optional:
                raise failure(f"The backend {self._name!r} could not {what}: {reason}") from error
            level = logging.DEBUG if self._optional else logging.WARNING
            logger.log(level, "Planning without %r, which could not %s: %s", self._name, what, reason)
            self.problem = f"it could not {what}: {reason}"
            return None
