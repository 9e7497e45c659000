"""A workload that runs a whole plan on an executor."""

import copy
import re
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dinfer import _core
from dinfer.backend import LayerTime, Workload
from dinfer.errors import Error
from dinfer.ir.graph import Array
from dinfer.runtime.telemetry.spans import Span

_CONTEXT = re.compile(r"^Partition \d+ of .*? failed on \S+: ")


class _Sequence:
    """Stands for state that the plan's hosts have, which is freed when this is dropped."""

    def __init__(self, executor: _core.Executor, routed: _core.Plan) -> None:
        self.name = secrets.token_hex(8)
        weakref.finalize(self, executor.end_sequence, routed, self.name).atexit = False


class NestedModel(Workload):
    def __init__(
        self, executor: _core.Executor, routed: _core.Plan, outputs: Sequence[str], close: Callable[[], None]
    ) -> None:
        """`close` is called when this is dropped."""
        self._executor, self._routed, self._outputs = executor, routed, outputs
        self._record: Callable[[LayerTime], None] | None = None
        weakref.finalize(self, close).atexit = False

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        if state is not None and not state:
            state["sequence"] = _Sequence(self._executor, self._routed)
        is_timed = self._record is not None
        try:
            return self._executor.run(
                self._routed,
                dict(inputs),
                self._outputs if outputs is None else outputs,
                state["sequence"].name if state else "",
                retry="never",  # its own caller does that
                traced=is_timed,
                layers=is_timed,
                report=self._report if is_timed else None,
            )
        except Error as error:  # the caller's own host says which partition failed
            raise type(error)(_CONTEXT.sub("", str(error))) from error

    def timed(
        self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]
    ) -> AbstractContextManager[Workload]:
        twin = copy.copy(self)
        twin._record = record
        return nullcontext(twin)

    def _report(self, _compute_ns: int, spans: Sequence[Span]) -> None:
        shift = time.monotonic_ns() - time.time_ns()
        for span in spans:
            if span.kind == "layer" and self._record:
                self._record(LayerTime(span.name, span.op, span.start_ns + shift, span.end_ns + shift))
