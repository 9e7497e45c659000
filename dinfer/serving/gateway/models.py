"""The models that a gateway offers, by name and version."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from dinfer import _core, timers
from dinfer.ir.graph import STRING
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Wiring
from dinfer.serving.gateway.catalogue import Absence, Catalogue, Offer, Origin
from dinfer.serving.gateway.monitoring.failures import Privacy
from dinfer.serving.gateway.monitoring.statistics import Statistics
from dinfer.serving.gateway.ports import ports_of
from dinfer.serving.gateway.routing import Routing

if TYPE_CHECKING:
    from dinfer.serving.gateway.fronts import Hosted

_MOST_REMOVED = 100


class Version(NamedTuple):
    """What is still known of a version once it has been removed. It keeps no plan alive."""

    name: str
    number: str
    origin: Origin
    counters: _core.Counters
    privacy: Privacy

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.number

    @property
    def statistics(self) -> Statistics:
        return Statistics(**self.counters.totals())


@dataclass(frozen=True, slots=True)
class Served:
    wiring: Wiring
    offer: Offer
    signature: Signature
    """As clients see it."""
    queues: bool
    """Whether its requests wait at the gateway, to be batched or for a queue's timeout."""
    routed: _core.Plan
    core: _core.Model
    front: "Hosted | None" = None
    """Of a language model."""

    @property
    def statistics(self) -> Statistics:
        return self.version.statistics

    @property
    def version(self) -> Version:
        wiring, privacy = self.wiring, self._privacy()
        return Version(wiring.name, wiring.version, self.offer.origin, self.core.counters, privacy)

    def _privacy(self) -> Privacy:
        if self.wiring.is_program:
            return "program"
        takes_text = any(info.dtype == STRING for info in self.signature.inputs)
        return "text" if takes_text or self.front or self.offer.policy.steps else "numbers"


class Models:
    def __init__(self, core: _core.Gateway, routing: Routing, strict_readiness: bool = False) -> None:
        self.loaded = False
        """Whether the coordinator has been through its repository once."""
        self.absences: Sequence[Absence] = ()
        self._core, self._routing, self._is_strict = core, routing, strict_readiness
        self._served: Mapping[str, Served] = {}  # by plan id, in the order of names and the newest first
        self._removed: dict[tuple[str, str], tuple[Version, float]] = {}

    def __iter__(self) -> Iterator[Served]:
        return iter(self._served.values())

    @property
    def are_ready(self) -> bool:
        """Unless it is strict, one in trouble does not take the others out of service."""
        each = (self.readiness(served)[0] for served in self)
        if self._is_strict:
            return self.loaded and all(each) and not any(absence.failed for absence in self.absences)
        return self.loaded and (any(each) or not self._served)

    @property
    def removed(self) -> list[tuple[Version, float]]:
        """The versions that were removed lately, each with the time of that."""
        oldest = time.time() - timers.REMOVED.seconds
        return [each for each in self._removed.values() if each[1] > oldest]

    def update(self, catalogue: Catalogue) -> None:
        by_version = {(served.wiring.name, served.wiring.version): served for served in self}
        # A model that comes back after an unload counts from zero, as on Triton.
        arriving = {self._routing.table.plans[offer.plan_id].wiring.name for offer in catalogue.offers}
        arriving -= {name for name, _ in by_version}
        self._removed = {key: each for key, each in self._removed.items() if key[0] not in arriving}
        offered = [
            known
            if (known := self._served.get(o.plan_id)) and (known.offer is o or known.offer == o)
            else self._serve(o, by_version)
            for o in catalogue.offers
        ]
        offered.sort(key=lambda each: (each.wiring.name, -int(each.wiring.version)))
        reasons = {
            each.name: each.reason
            if each.failed
            else "it has not been asked for, or a client has unloaded it."
            for each in reversed(catalogue.absences)
        }
        self._core.offer([served.core for served in offered], reasons)
        self._served = {served.offer.plan_id: served for served in offered}
        present = {(served.wiring.name, served.wiring.version) for served in offered}
        gone = [(served.version, time.time()) for key, served in by_version.items() if key not in present]
        kept = [each for each in self.removed if each[0].key not in present]
        self._removed = {each[0].key: each for each in (kept + gone)[-_MOST_REMOVED:]}
        self.absences, self.loaded = catalogue.absences, True

    def find(self, name: str, version: str) -> Served:
        """With no version, the newest."""
        return self._served[self._core.find(name, version)]

    def versions(self, name: str) -> list[Served]:
        """The newest first."""
        self.find(name, "")
        return [served for served in self if served.wiring.name == name]

    def readiness(self, served: Served) -> tuple[bool, str]:
        """With why it takes no requests, unless that is only a worker's replacement."""
        return self._core.readiness(served.core, served.routed)

    def _serve(self, offer: Offer, by_version: Mapping[tuple[str, str], Served]) -> Served:
        wiring, routed = self._routing.table.plans[offer.plan_id].wiring, self._routing.plans[offer.plan_id]
        replaced = by_version.get(key := (wiring.name, wiring.version))  # or its counters would run backwards
        earlier = replaced.version if replaced else self._removed[key][0] if key in self._removed else None
        front = None
        if offer.generation:
            totals = replaced.front.totals if replaced and replaced.front else None
            front = self._routing.front(offer.plan_id, offer.generation, totals)
            wiring = replace(wiring, stateful=False)  # its sequences are not its clients'
        joins = offer.batching and not wiring.is_program  # whose batches are made on its workers
        queues = joins or (offer.policy.limits_queue and not wiring.stateful and not front)
        signature = offer.contract.signature(wiring.signature) if offer.contract else wiring.signature
        plan, sides = front.plan if front else routed, ports_of(signature, offer)
        core = self._core.model(
            plan, offer, sides, wiring.stateful, queues, earlier.counters if earlier else None
        )
        return Served(wiring, offer, signature, queues, routed, core, front)
