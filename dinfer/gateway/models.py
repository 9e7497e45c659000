"""The models that a gateway offers, by name and version."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dinfer.errors import ModelError, NotFoundError, UnavailableError, listing
from dinfer.gateway.batching import Batcher
from dinfer.gateway.catalogue import Absence, Catalogue, Offer
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.statistics import Statistics
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Wiring

_UNKNOWN = "Request for unknown model:"  # Triton's clients look for these words


@dataclass(frozen=True, slots=True)
class Served:
    wiring: Wiring
    offer: Offer
    statistics: Statistics
    batcher: Batcher | None
    signature: Signature
    """As clients see it."""


class Models:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.loaded = False
        """Whether the coordinator has been through its repository once."""
        self.absences: Sequence[Absence] = ()
        self._dispatcher = dispatcher
        self._versions: Mapping[str, Mapping[str, Served]] = {}  # the newest first

    def __iter__(self) -> Iterator[Served]:
        return (served for versions in self._versions.values() for served in versions.values())

    def __contains__(self, name: str) -> bool:
        return name in self._versions

    def update(self, catalogue: Catalogue) -> None:
        known = {served.offer.plan_id: served for served in self}
        offered = [
            served if (served := known.get(offer.plan_id)) and served.offer == offer else self._serve(offer)
            for offer in catalogue.offers
        ]
        versions: dict[str, dict[str, Served]] = {}
        for served in sorted(offered, key=lambda each: (each.wiring.name, -int(each.wiring.version))):
            versions.setdefault(served.wiring.name, {})[served.wiring.version] = served
        self._versions, self.absences, self.loaded = versions, catalogue.absences, True

    def versions(self, name: str) -> Mapping[str, Served]:
        if name in self._versions:
            return self._versions[name]
        if not self.loaded:
            raise UnavailableError("The server is still loading its models.")
        if absence := next((each for each in self.absences if each.name == name), None):
            reason = absence.reason if absence.failed else "a client has unloaded it."
            raise ModelError(f"{name!r} is not loaded: {reason}")
        raise NotFoundError(
            f"{_UNKNOWN} there is no model {name[:200]!r}; this server has {listing(self._versions)}."
        )

    def find(self, name: str, version: str) -> Served:
        """With no version, the newest."""
        versions = self.versions(name)
        if not version:
            return next(iter(versions.values()))
        if version not in versions:
            raise NotFoundError(
                f"{_UNKNOWN} {name!r} has no version {version[:40]!r}; it has {', '.join(versions)}."
            )
        return versions[version]

    def _serve(self, offer: Offer) -> Served:
        wiring = self._dispatcher.table.plans[offer.plan_id].wiring
        replaced = self._versions.get(wiring.name, {}).get(wiring.version)
        statistics = replaced.statistics if replaced else Statistics()  # or counters would run backwards
        queues = offer.batching or (offer.policy.limits_queue and not wiring.stateful)
        batcher = Batcher(offer, self._dispatcher, statistics) if queues else None
        signature = offer.contract.signature(wiring.signature) if offer.contract else wiring.signature
        return Served(wiring, offer, statistics, batcher, signature)
