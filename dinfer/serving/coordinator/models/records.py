"""What the model manager knows of each model."""

import copy
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from dinfer.backoff import Backoff
from dinfer.serving.coordinator.models.versions import Basis, LoadedVersion
from dinfer.serving.gateway.catalogue import Offer, Pins, Step
from dinfer.serving.repository import Entry, Stamp
from dinfer.serving.repository.dependencies import owner_of, with_steps
from dinfer.serving.repository.ensemble import Found, Interface


class Demand(Enum):
    NONE = auto()
    STEP = auto()
    """It is wanted only because an ensemble is."""
    NAMED = auto()
    """By the operator."""
    REQUESTED = auto()
    """By a client."""
    UNLOADED = auto()
    """It stays so until a client loads it, or one of its ensembles."""


class Failure(NamedTuple):
    """It does not keep the error, whose traceback would keep the model's weights."""

    code: str
    text: str
    tried: Basis | None
    """None if the same files may do better next time."""


class Record:
    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.versions: dict[str, LoadedVersion] = {}
        """The newest first."""
        self.failures: dict[str, Failure] = {}
        """By version. That of the model as a whole has the empty version."""
        self.stamp: Stamp | None = None
        """Its files, when they were last acted on."""
        self.vouched: Stamp | None = None
        """Its files when the operator, and not a client, had them loaded. They may link anywhere."""
        self.override = ""
        """A client's config. It lasts until an unload, or a load from files that have changed."""
        self.pins = Pins()
        """They last until an unload."""
        self.ensemble: Entry | None = None
        """If it is one, its entry, which is tried again whenever a step's model changes."""
        self.retry = Backoff(2.0, 300.0)
        """For a failure that may pass."""

    @property
    def is_wanted(self) -> bool:
        return self.demand not in (Demand.NONE, Demand.UNLOADED)

    @property
    def offers(self) -> list[Offer]:
        return [offer for version in self.versions.values() for offer in version.offers]

    def steps(self, as_served: bool) -> list[Step]:
        """Of its loaded versions, and of its entry unless `as_served` and one is loaded."""
        steps = [step for version in self.versions.values() for step in version.basis.configuration.steps]
        if self.ensemble and not (as_served and self.versions):
            steps += self.ensemble.configuration.steps
        return steps

    def unload(self, demand: Demand) -> None:
        self.demand, self.versions, self.failures = demand, {}, {}
        self.stamp, self.override, self.pins, self.ensemble = None, "", Pins(), None

    def override_for(self, stamp: Stamp) -> str:
        return self.override if stamp == self.stamp else ""

    def copy(self) -> "Record":
        twin = copy.copy(self)
        twin.failures, twin.retry = dict(self.failures), copy.copy(self.retry)
        return twin


class Records(dict[str, Record]):
    """By the models' names."""

    def steps_of(self, name: str, as_served: bool = False) -> list[str]:
        """The models that it uses directly, among those that are known."""
        owners = (owner_of(step.model, self) for step in self[name].steps(as_served))
        return [owner for owner in owners if owner in self]

    def find_steps(self, ensemble: str, steps: Sequence[Step]) -> Found:
        return tuple(self._find(ensemble, step) for step in steps)

    def _find(self, ensemble: str, step: Step) -> Interface | str:
        owner = owner_of(step.model, self)
        if (model := self.get(owner)) is None:
            return "the repository has no such model"
        if ensemble in with_steps([owner], lambda name: self.steps_of(name, as_served=True)):
            return f"that leads back to {ensemble!r}, so ensembles form a cycle"
        versions = model.versions
        if found := versions.get(step.version) if step.version else next(iter(versions.values()), None):
            return found.interfaces.get(step.model, f"{owner!r} has no such signature")
        failures = (model.failures[key] for key in model.failures if step.version in ("", key) or not key)
        if failure := next(failures, None):
            return f"that has failed to load: {failure.text}"
        if not versions:
            return "that is not loaded"
        hint = " (a step's model_version is 0 unless it is given, and -1 is the newest)" * (
            step.version == "0"
        )
        return f"its version {step.version} is not loaded, only {', '.join(versions)}{hint}"
