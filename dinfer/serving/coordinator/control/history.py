"""What a new catalogue changes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dinfer.runtime.wiring import Wiring
from dinfer.serving.gateway.catalogue import Catalogue


def with_first_loads(old: Catalogue, new: Catalogue) -> Catalogue:
    """A plan that a new coordinator has taken over was loaded when the first one loaded it."""
    origins = {offer.plan_id: offer.origin for offer in old.offers}
    offers = [
        replace(offer, origin=first)
        if (first := origins.get(offer.plan_id))
        and first != offer.origin
        and first.sha256 == offer.origin.sha256
        else offer
        for offer in new.offers
    ]
    return replace(new, offers=offers)


def differences(old: Catalogue, new: Catalogue, wirings: Mapping[str, Wiring]) -> Iterator[tuple[str, bool]]:
    """Each in a sentence, with whether it is a warning. `wirings` are by plan id."""
    before, after = _versions(old, wirings), _versions(new, wirings)
    for name in before | after:
        had, has = before.get(name, {}), after.get(name, {})
        gone = sorted(had.keys() - has.keys(), reverse=True)
        for number, plan_id in sorted(has.items(), reverse=True):
            if number in had:
                if plan_id != had[number]:
                    yield f"Loaded version {number} of {name} again.", False
            elif not gone:
                yield f"Loaded version {number} of {name}.", False
            elif (replaced := gone.pop(0)) > number:
                yield f"Rolled {name} back from version {replaced} to {number}.", True
            else:
                yield f"Loaded version {number} of {name} in place of {replaced}.", False
        for number in gone:
            if has and number > max(has):
                yield f"Rolled {name} back from version {number} to {max(has)}.", True
            else:
                yield f"Unloaded version {number} of {name}.", False
    known = set(old.absences)
    for absence in new.absences:
        if absence.failed and absence not in known:
            which = f"version {absence.version} of {absence.name}" if absence.version else absence.name
            yield f"Cannot load {which}: {absence.reason}", True


def _versions(catalogue: Catalogue, wirings: Mapping[str, Wiring]) -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {}
    for offer in catalogue.offers:
        if wiring := wirings.get(offer.plan_id):
            found.setdefault(wiring.name, {})[int(wiring.version)] = offer.plan_id
    return found
