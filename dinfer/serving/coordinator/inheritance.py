"""The plans that a restarted coordinator finds in service. Each stays until it is taken over or drained."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dinfer.compiler.planner import Plan
from dinfer.errors import Error
from dinfer.runtime.encoding import encode_partition
from dinfer.runtime.wire.arrays import to_buffer
from dinfer.runtime.wire.graphs import GraphEncoder
from dinfer.runtime.wiring import PartitionSpec, Wiring
from dinfer.serving.coordinator.placement.assignment import Tenancy
from dinfer.serving.coordinator.seat import Seat
from dinfer.serving.gateway.table import Routes


class Testament(NamedTuple):
    """What a coordinator leaves with each plan's routes."""

    fingerprint: str
    tenancies: Sequence[Tenancy]
    """By stage."""


def fingerprint(plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec]) -> str:
    """The same for two plans if the gateways and workers of one would do for the other."""
    constants = {name: array.tolist() for name, array in wiring.constant_outputs.items()}
    outside = plan.graph.input_aliases, plan.graph.output_aliases, wiring.feeds, constants
    stages = [(stage.backend, stage.threads, stage.workers) for stage in plan.stages]
    stated = [info.normalization for info in wiring.signature.inputs]
    digest = hashlib.sha256(repr((plan.backends, stages, outside, stated)).encode())
    digest.update(repr((wiring.signature.inputs, wiring.signature.outputs)).encode())
    for name, value in wiring.defaults.items():
        digest.update(name.encode())
        digest.update(b"" if value is None else to_buffer(value))
    for spec in specs:
        partition = encode_partition(spec, GraphEncoder(digests=True))
        partition.key.plan_id = ""
        digest.update(partition.SerializeToString(deterministic=True))
    return digest.hexdigest()


class Inheritance:
    def __init__(self, plans: Mapping[str, Routes], seats: Collection[Seat]) -> None:
        self._plans = dict(plans)
        self.on_offer = frozenset(plans)
        """Those that clients may be using, until the new catalogue is offered. The rest then drain."""
        self._holders: dict[str, list[Seat]] = {plan_id: [] for plan_id in plans}
        for seat in seats:
            for plan_id, routes in plans.items():
                for workers, tenancy in zip(routes.replicas, _testament(routes).tenancies, strict=True):
                    if seat.worker.info.id in workers:
                        seat.claims[_claim(plan_id)] = tenancy
                        self._holders[plan_id].append(seat)
            if not seat.worker.standalone:  # which may have other servers' plans
                for plan_id in {each.key.plan_id for each in seat.worker.info.partitions} - plans.keys():
                    seat.drop(plan_id)

    def __contains__(self, plan_id: str) -> bool:
        return plan_id in self._plans

    @property
    def seats(self) -> list[Seat]:
        return [seat for seats in list(self._holders.values()) for seat in seats]

    def routes(self) -> dict[str, Routes]:
        """Less the workers that have been lost."""
        present = {seat.worker.info.id for seat in self.seats}
        return {
            plan_id: replace(routes, replicas=[[w for w in each if w in present] for each in routes.replicas])
            for plan_id, routes in self._plans.copy().items()
        }

    def take_over(self, wanted: str) -> str | None:
        """The id of the plan with this fingerprint. It needs no more room on its seats."""
        for plan_id, routes in self._plans.copy().items():
            if plan_id in self.on_offer and _testament(routes).fingerprint == wanted:
                for seat in self._holders[plan_id]:
                    seat.claims[_claim(plan_id)] = seat.claims[_claim(plan_id)]._replace(memory_bytes=0)
                return plan_id
        return None

    def retire(self, plan_id: str) -> list[Seat]:
        """Takes it off the routes, and gives the seats to `release` once those are published."""
        self._plans.pop(plan_id, None)
        return self._holders.pop(plan_id, [])

    @staticmethod
    def release(plan_id: str, seats: Collection[Seat]) -> None:
        for seat in seats:
            if plan_id not in seat.shares:
                with contextlib.suppress(Error):
                    seat.worker.unload(plan_id)
            seat.claims.pop(_claim(plan_id), None)


def _testament(routes: Routes) -> Testament:
    assert isinstance(routes.testament, Testament)
    return routes.testament


def _claim(plan_id: str) -> str:
    return f"inherited {plan_id}"
