"""The sequences of models that keep state. Each stays on one route, where that state is."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.errors import Error, InputError, LimitError, ModelError, UnavailableError, from_code
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.models import Models, Served
from dinfer.gateway.parameters import Step
from dinfer.graph import Array
from dinfer.runtime.driver import Driver, Job


@dataclass(slots=True, eq=False)
class _Sequence:
    id: int | str
    models: Mapping[str, Served]
    """By name. There are several where the signatures of one file share variables."""
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    """What workers call it. A client's id may be used again, and this never is."""
    routes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each of its models that has run a step."""
    variables: dict[str, Array] = field(default_factory=dict)
    """The shared ones that its steps have set."""
    steps: int = 0
    """Those that are running or waiting."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_used: float = 0.0
    closed: bool = False
    """Whether it takes no further steps."""
    loss: str = ""
    """Why its state is gone. It stays known until it ends or is idle, so that its client is told."""

    def is_idle(self, now: float) -> bool:
        timeout = next(iter(self.models.values())).offer.policy.sequence_timeout
        return not self.steps and now - self.last_used > timeout


class Sequences:
    def __init__(self, dispatcher: Dispatcher, driver: Driver, models: Models) -> None:
        self._dispatcher, self._driver, self._models = dispatcher, driver, models
        self._open: dict[tuple[str, int | str], dict[str, _Sequence]] = {}  # by model and id, then version
        self.by_host: Counter[str] = Counter()
        self.by_plan: Counter[str] = Counter()
        """How many hold state."""

    def model_of(self, name: str, version: str, step: Step) -> Served | None:
        """A sequence ends on the version that it began on, be that still offered or not."""
        sequence = None if step.starts else self._find(name, version, step)
        return sequence.models[name] if sequence else None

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
            self._close(sequence)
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

    def expire(self) -> None:
        """Ends those that are idle, and those of models that are gone."""
        now = time.monotonic()
        for sequence in self._all():
            if sequence.is_idle(now) or not any(name in self._models for name in sequence.models):
                self._close(sequence)

    def _all(self) -> set[_Sequence]:
        return {sequence for versions in self._open.values() for sequence in versions.values()}

    def _find(self, name: str, version: str, step: Step) -> _Sequence | None:
        versions = self._open.get((name, step.id), {})
        return versions.get(version) if version else next(reversed(versions.values()), None)

    def _start(self, served: Served, step: Step) -> _Sequence:
        model, most = served.wiring, served.offer.policy.max_sequences
        together = {name: self._models.find(name, model.version) for name in served.offer.sequence_models}
        sequence = _Sequence(step.id, together or {model.name: served})
        for name in sequence.models:
            if earlier := self._find(name, model.version, step):
                self._close(earlier)
        if self.by_plan[model.plan_id] >= most:
            self._forget_lost(model.name)
        if self.by_plan[model.plan_id] >= most:
            raise LimitError(
                f"{model.name!r} has its limit of {most} sequences; end one, or try again later."
            )
        for name, each in sequence.models.items():
            self.by_plan[each.wiring.plan_id] += 1
            self._open.setdefault((name, step.id), {})[model.version] = sequence
        return sequence

    def _forget_lost(self, model: str) -> None:
        """Their clients may well have gone on under new ids, for which there must be room."""
        for sequence in self._all():
            if model in sequence.models and sequence.loss:
                self._close(sequence)

    async def _run_step(self, sequence: _Sequence, job: Job, step: Step) -> Mapping[str, Array]:
        """It has one attempt, since a second might find the state already moved on."""
        model = job.model
        job.sequence, job.sequence_starts = sequence.name, model.name not in sequence.routes
        if job.sequence_starts:
            routes = await self._dispatcher.await_routes(job)
            router = self._driver.router
            sequence.routes[model.name] = tuple(
                min(hosts, key=lambda host: (not router.has_healthy([host]), self.by_host[host]), default="")
                for hosts in routes.replicas
            )
            self.by_host.update(sequence.routes[model.name])
        known = (each.before for each in model.shared_variables if each.before in sequence.variables)
        changed = {each.after: each.before for each in model.shared_variables if each.after}
        job.inputs = {**job.inputs, **{name: sequence.variables[name] for name in known}}
        job.outputs = (*job.outputs, *changed)
        outcome = await self._dispatcher.attempt(job, [(host,) for host in sequence.routes[model.name]])
        if isinstance(outcome, UnavailableError):
            sequence.loss = f"its worker failed ({str(outcome).rstrip('.')})"
            raise _lost(step, sequence.loss)
        if isinstance(outcome, Error):
            raise from_code(outcome.code, str(outcome))
        # A result may be leased from its worker.
        sequence.variables.update((before, outcome[after].copy()) for after, before in changed.items())
        return outcome

    def _close(self, sequence: _Sequence) -> None:
        for name, served in sequence.models.items():
            versions = self._open[name, sequence.id]
            del versions[served.wiring.version]
            if not versions:
                del self._open[name, sequence.id]
        sequence.closed = True
        self._free_if_done(sequence)

    def _free_if_done(self, sequence: _Sequence) -> None:
        if sequence.closed and not sequence.steps:
            hosts = [host for route in sequence.routes.values() for host in route]
            self._driver.end_sequence(sequence.name, hosts)
            self.by_host -= Counter(hosts)
            self.by_plan -= Counter(served.wiring.plan_id for served in sequence.models.values())


def _lost(step: Step, reason: str) -> Error:
    return ModelError(f"The state of sequence {step.id!r} is lost, since {reason}. Start it again.")
