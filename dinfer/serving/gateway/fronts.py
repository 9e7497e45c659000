"""Hosts language models' fronts in the gateway's own process, where no worker's death takes a stream."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from dinfer import _core
from dinfer.machine import available_cores
from dinfer.runtime.wiring import Destination
from dinfer.serving.gateway.table import Routes
from dinfer.serving.generation.files import Generation
from dinfer.serving.generation.front import Front
from dinfer.serving.generation.scheduler import Scheduler
from dinfer.serving.generation.steps import Steps
from dinfer.serving.generation.totals import Totals

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language


@dataclass
class Hosted:
    plan: _core.Plan
    """Its requests are the clients', while those of the decoder's own plan are steps."""
    scheduler: Scheduler
    totals: Totals
    workers: frozenset[str] = frozenset()

    def follow(self, routes: Routes) -> None:
        if (workers := frozenset(worker for stage in routes.replicas for worker in stage)) != self.workers:
            self.workers = workers
            self.scheduler.reroute(len(workers))


class Fronts:
    def __init__(self, executor: _core.Executor, mesh: _core.Mesh) -> None:
        self._executor, self._id = executor, f"{mesh.id}-text"
        self._host = _core.Host(self._id, mesh.links, "text", available_cores(), lane_per_model=True)
        self._reader = ThreadPoolExecutor(1, "dinfer-tokenizer")
        self.hosted: dict[str, Hosted] = {}
        """By plan id."""

    def add(
        self, routes: Routes, routed: _core.Plan, generation: Generation, totals: Totals | None
    ) -> Hosted:
        """It goes on with the totals of the one that it replaces."""
        wiring, decoder, totals = routes.wiring, generation.decoder, totals or Totals()
        scheduler = Scheduler(partial(Steps, self._executor, routed, decoder), decoder, generation.abilities)
        front = Front(wiring.name, self._reader.submit(_read, generation), scheduler, totals)
        self._host.load_program(wiring.name, wiring.plan_id, front)
        own = replace(
            wiring,
            feeds=(Destination(0, 0, ()),),
            reports=1,
            constant_outputs={},
            defaults={},
            is_program=True,
        )
        hosted = self.hosted[wiring.plan_id] = Hosted(self._executor.plan(own), scheduler, totals)
        self._route(hosted, routes)
        return hosted

    def update(self, plans: Mapping[str, Routes]) -> None:
        for plan_id, hosted in list(self.hosted.items()):
            if plan_id in plans:
                self._route(hosted, plans[plan_id])
            else:
                self._executor.route(self.hosted.pop(plan_id).plan, None)
                self._host.unload(plan_id)

    def _route(self, hosted: Hosted, routes: Routes) -> None:
        self._executor.route(hosted.plan, [[self._id]], routes.problem)
        hosted.follow(routes)


def _read(generation: Generation) -> "Language":
    from dinfer.serving.generation.language import Language

    return Language(generation.files, generation.decoder.max_context, generation.abilities.vocabulary)
