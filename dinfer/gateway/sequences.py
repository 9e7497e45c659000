"""The sequences of models that keep state. Each stays on one route, where that state is."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from dinfer.errors import Error, InputError, LimitError, ModelError, UnavailableError, from_code
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.models import Served
from dinfer.gateway.parameters import Step
from dinfer.graph import Array
from dinfer.runtime.driver import Driver, Job


@dataclass(slots=True, eq=False)
class _Sequence:
    served: Served
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    """What workers call it. A client's id may be used again, and this never is."""
    route: tuple[str, ...] = ()
    """Empty until its first step runs."""
    steps: int = 0
    """Those that are running or waiting."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_used: float = 0.0
    closed: bool = False
    """Whether it takes no further steps."""
    loss: str = ""
    """Why its state is gone. It stays known until it ends or is idle, so that its client is told."""


class Sequences:
    def __init__(self, dispatcher: Dispatcher, driver: Driver) -> None:
        self._dispatcher, self._driver = dispatcher, driver
        self._open: dict[tuple[str, int | str], dict[str, _Sequence]] = {}  # by model and id, then version
        self.by_host: Counter[str] = Counter()
        self.by_plan: Counter[str] = Counter()
        """How many hold state."""

    def model_of(self, name: str, version: str, step: Step) -> Served | None:
        """A sequence ends on the version that it began on, be that still offered or not."""
        sequence = None if step.starts else self._find(name, version, step)
        return sequence.served if sequence else None

    async def run(self, served: Served, job: Job, step: Step) -> Mapping[str, Array]:
        """Steps run in the order of the calls to this."""
        sequence = (
            self._start(served, step) if step.starts else self._find(job.model.name, job.model.version, step)
        )
        if sequence is None:
            raise InputError(
                f"{job.model.name!r} has no sequence {step.id!r}: it has ended, or was idle for over "
                f"{served.offer.policy.sequence_timeout:g} s. A first request must set sequence_start."
            )
        sequence.steps += 1
        if step.ends:
            self._close(job.model.name, step.id, sequence)
        try:
            async with sequence.turn:
                if not sequence.loss:
                    return await self._run_step(sequence, job, step)
            raise _lost(step, sequence.loss)
        except BaseException:
            sequence.loss = sequence.loss or "an earlier step failed, or was given up"
            raise
        finally:
            sequence.steps -= 1
            sequence.last_used = time.monotonic()
            self._free_if_done(sequence)

    def expire(self, is_offered: Callable[[str], bool]) -> None:
        """Ends those that are idle, and those of models that are gone."""
        now = time.monotonic()
        for name, key, sequence in list(self._all()):
            idle = (
                not sequence.steps
                and now - sequence.last_used > sequence.served.offer.policy.sequence_timeout
            )
            if idle or not is_offered(name):
                self._close(name, key, sequence)

    def _all(self) -> Iterator[tuple[str, int | str, _Sequence]]:
        for (name, key), versions in self._open.items():
            yield from ((name, key, sequence) for sequence in versions.values())

    def _find(self, name: str, version: str, step: Step) -> _Sequence | None:
        versions = self._open.get((name, step.id), {})
        return versions.get(version) if version else next(reversed(versions.values()), None)

    def _start(self, served: Served, step: Step) -> _Sequence:
        model, most = served.wiring, served.offer.policy.max_sequences
        if earlier := self._find(model.name, model.version, step):
            self._close(model.name, step.id, earlier)
        if self.by_plan[model.plan_id] >= most:
            self._forget_lost(model.name)
        if self.by_plan[model.plan_id] >= most:
            raise LimitError(
                f"{model.name!r} has its limit of {most} sequences; end one, or try again later."
            )
        self.by_plan[model.plan_id] += 1
        sequence = self._open.setdefault((model.name, step.id), {})[model.version] = _Sequence(served)
        return sequence

    def _forget_lost(self, model: str) -> None:
        """Their clients may well have gone on under new ids, for which there must be room."""
        for name, key, sequence in list(self._all()):
            if name == model and sequence.loss:
                self._close(name, key, sequence)

    async def _run_step(self, sequence: _Sequence, job: Job, step: Step) -> Mapping[str, Array]:
        """It has one attempt, since a second might find the state already moved on."""
        if step.starts:
            routes = await self._dispatcher.await_routes(job)
            router = self._driver.router
            sequence.route = tuple(
                min(hosts, key=lambda host: (not router.has_healthy([host]), self.by_host[host]), default="")
                for hosts in routes.replicas
            )
            self.by_host.update(sequence.route)
        job.sequence, job.sequence_starts = sequence.name, step.starts
        outcome = await self._dispatcher.attempt(job, [(host,) for host in sequence.route])
        if isinstance(outcome, UnavailableError):
            sequence.loss = f"its worker failed ({str(outcome).rstrip('.')})"
            raise _lost(step, sequence.loss)
        if isinstance(outcome, Error):
            raise from_code(outcome.code, str(outcome))
        return outcome

    def _close(self, name: str, key: int | str, sequence: _Sequence) -> None:
        versions = self._open[name, key]
        del versions[sequence.served.wiring.version]
        if not versions:
            del self._open[name, key]
        sequence.closed = True
        self._free_if_done(sequence)

    def _free_if_done(self, sequence: _Sequence) -> None:
        if sequence.closed and not sequence.steps:
            self._driver.end_sequence(sequence.name, sequence.route)
            self.by_host -= Counter(sequence.route)
            self.by_plan -= Counter([sequence.served.wiring.plan_id])


def _lost(step: Step, reason: str) -> Error:
    return ModelError(f"The state of sequence {step.id!r} is lost, since {reason}. Start it again.")
