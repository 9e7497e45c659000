"""Routes and catalogues are sent as their changes, so that a load costs the same among many models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from dinfer.serving.gateway.catalogue import Catalogue, Offer
from dinfer.serving.gateway.table import Routes, RoutingTable

_T = TypeVar("_T")

Announcement = tuple[RoutingTable, Catalogue | None]


class Changes(NamedTuple):
    table: RoutingTable
    """Without its plans, as the catalogue is without its offers."""
    catalogue: Catalogue | None
    plans: Mapping[str, Routes | None]
    """All of them, with None for each that is as it was. So are the offers."""
    offers: Mapping[str, Offer | None]

    @classmethod
    def between(cls, old: Announcement, new: Announcement) -> "Changes":
        table, catalogue = new
        rest = replace(table, plans={}), catalogue and replace(catalogue, offers=())
        return cls(*rest, _changed(old[0].plans, table.plans), _changed(_offers(old[1]), _offers(catalogue)))

    def applied_to(self, old: Announcement) -> Announcement:
        offers = list(_patched(_offers(old[1]), self.offers).values())
        table = replace(self.table, plans=_patched(old[0].plans, self.plans))
        return table, self.catalogue and replace(self.catalogue, offers=offers)


def _offers(catalogue: Catalogue | None) -> dict[str, Offer]:
    return {offer.plan_id: offer for offer in catalogue.offers} if catalogue else {}


def _changed(old: Mapping[str, _T], new: Mapping[str, _T]) -> dict[str, _T | None]:
    return {
        key: None if (was := old.get(key)) is value or was == value else value for key, value in new.items()
    }


def _patched(old: Mapping[str, _T], changed: Mapping[str, _T | None]) -> dict[str, _T]:
    return {key: old[key] if value is None else value for key, value in changed.items()}
