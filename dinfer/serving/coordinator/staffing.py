"""What one model asks of workers: for the planner's questions, and then for its stages."""

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.errors import Error
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.coordinator.placement.assignment import Tenancy, Want
from dinfer.serving.coordinator.placement.resources import (
    CPU,
    MEMORY,
    Order,
    Resources,
    barred_in_words,
    covers,
    overridden,
    with_resources,
)
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.roster import Roster
from dinfer.serving.coordinator.seat import REPLACEMENT_SECONDS, Seat
from dinfer.serving.coordinator.worker_client import WorkerClient

# Any node has room for a smaller stage, as it has for the worker's own process.
LARGE_STAGE_BYTES = 256 << 20
_MOST_OF_A_NODE = 0.99  # since other workers there hold a byte each

_PLANNING = "planning"  # in place of a plan's id
_QUESTIONS = Tenancy("", 0)


class Staffing:
    def __init__(
        self, pool: WorkerPool, roster: Roster, given: Mapping[str, Resources], optional: Collection[str]
    ) -> None:
        """`given` are the user's resources. No one waits for those of an `optional` backend."""
        self._pool, self._roster, self._given, self._optional = pool, roster, given, optional
        self._scarce = threading.Lock()  # or two backends might each count on the last device
        self._named: set[str] = set()

    def advisor(self, choice: BackendChoice) -> WorkerClient:
        """One to put the planner's questions to. It stays until `dismiss_advisors`."""
        seats = self._advisors(choice)
        for patience in (0, 0 if seats[0].worker.standalone else REPLACEMENT_SECONDS):
            for seat in seats:
                if seat.wait_until_up(patience):
                    return seat.worker
        return seats[0].worker

    def start_advisors(self, choices: Sequence[BackendChoice]) -> None:
        """Side by side. One that cannot start is left to fail again when it is asked for."""

        def start(choice: BackendChoice) -> None:
            with contextlib.suppress(Error):
                self._advisors(choice)

        executor = ThreadPoolExecutor(len(choices) or 1)
        try:
            list(executor.map(start, choices))
        finally:
            executor.shutdown(wait=False)  # or Ctrl-C would wait for a node that is installing libraries

    def dismiss_advisors(self) -> None:
        self._roster.release(_PLANNING, self._roster.seats)

    def wants(self, plan: Plan, model: str, settings: LoadSettings) -> dict[int, Want]:
        """For each stage that has no standalone workers. Only replicas that the user named are a must."""
        choices = {choice.name: choice for choice in plan.backends}
        return {
            index: Want(
                self._with_memory(self._order(choices[stage.backend]), stage.memory_bytes),
                Tenancy(model, index, stage.memory_bytes, stage.memory_limit),
                settings.replicas or 1,
                stage.replicas or 1,
                stage.near_previous and index > 0 and not plan.stages[index - 1].workers,
                CPU not in self._given.get(stage.backend, {}),
            )
            for index, stage in enumerate(plan.stages)
            if not stage.workers
        }

    def _advisors(self, choice: BackendChoice) -> Sequence[Seat]:
        if choice.name in self._pool.remotes.workers:
            return [
                s for s in self._roster.seats if s.worker.standalone and s.order.choice.name == choice.name
            ]
        want = Want(self._order(choice), _QUESTIONS)
        self._name_barred_nodes(want.order)
        with self._scarce if want.order.needs else contextlib.nullcontext():
            return (
                self._roster.claim_any(_PLANNING, want)
                or self._roster.claim(_PLANNING, [want], patient=choice.name not in self._optional)[0]
            )

    def _name_barred_nodes(self, order: Order) -> None:
        """If all are, the backend's absence says it."""
        name = order.choice.name
        if name in self._optional or name in self._named:
            return
        self._named.add(name)
        if cluster := self._pool.cluster([order.choice]):
            suited = with_resources(cluster, order.needs)
            if not cluster.barred.get(name, {}).keys() >= set(suited):
                for sentence in barred_in_words(cluster, name, suited):
                    self._roster.warn_once(sentence)

    def _order(self, choice: BackendChoice) -> Order:
        own = self._pool.traits(choice).resources
        return Order(choice, overridden(own, self._given.get(choice.name, {})))

    def _with_memory(self, order: Order, size: int) -> Order:
        """Only where there is a choice of nodes."""
        if size < LARGE_STAGE_BYTES or MEMORY in self._given.get(order.choice.name, {}):
            return order
        cluster = self._pool.cluster()
        if cluster is None or (len(cluster.nodes) < 2 and not cluster.may_grow):
            return order
        # Ray offers less than a node has, which is what the stage was cut to fit.
        offers = [
            node.total.get(MEMORY, 0) for node in cluster.nodes.values() if covers(node.total, order.needs)
        ]
        return replace(
            order, reserved={MEMORY: min(size, int(_MOST_OF_A_NODE * max(offers)) if offers else size)}
        )
