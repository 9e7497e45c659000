"""Keeps what is served in step with the repository. A version that serves goes only when another is ready."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dinfer.client.messages import UNLOADED
from dinfer.compiler.planner import Plan
from dinfer.errors import Error, ModelError, NotFoundError, UnavailableError, as_error, brief
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.records import Demand, Failure, Record, Records
from dinfer.serving.coordinator.models.versions import Basis, Defaults, LoadedVersion, VersionLoader
from dinfer.serving.gateway.catalogue import Absence, Catalogue, Offer, Pins
from dinfer.serving.gateway.trials.runner import AbsentCallee
from dinfer.serving.repository import Entry, Repository, Stamp, Version
from dinfer.serving.repository.dependencies import owner_of, with_steps

logger = logging.getLogger(__name__)


class ModelManager:
    """It writes the plans and the catalogue of the desired state. One thread at a time may use it."""

    def __init__(
        self,
        repository: Repository,
        deployment: Deployment,
        defaults: Defaults,
        named: Collection[str] | None,
        watch: bool,
    ) -> None:
        """It loads the `named` models and their steps unasked, or with None all."""
        self._repository, self._deployment, self._named = repository, deployment, named
        self._loader = VersionLoader(repository, deployment, defaults)
        self.models = Records()
        self._last_scan: Mapping[str, Stamp] = {}
        self._watch, self._started = watch, False
        self._earlier: Sequence[Offer] = ()  # at the start, those of the last coordinator
        self._is_stale = False  # whether the catalogue lacks a change
        self._held_back: list[Error] | None = None  # failures that may be raised, and so are not yet logged
        self._callers: set[str] | None = set()  # at the start, those whose trials need a later model

    @property
    def plans(self) -> dict[str, Plan]:
        """That of each model's newest version."""
        newest = (next(iter(model.versions.values()), None) for model in list(self.models.values()))
        return {name: plan for version in newest if version for name, plan in version.plans.items()}

    def load_all(self, need_one: bool, earlier: Catalogue) -> None:
        """What clients have had an `earlier` coordinator do still holds."""
        found = self._last_scan = self._repository.scan()
        self.enrol(found)
        configs, self._earlier = {}, earlier.offers
        for name, stamp in found.items():
            model = self.models[name]
            model.vouched = stamp
            if name in earlier.requested:
                model.demand, (configs[name], model.pins) = Demand.REQUESTED, earlier.requested[name]
            elif name in earlier.unloaded:
                model.demand, need_one = Demand.UNLOADED, False
        self._held_back = [] if need_one and len(found) == 1 else None
        while due := [name for name, model in self.models.items() if model.is_wanted and model.stamp is None]:
            for name in due:
                self.update(name, found[name], config=configs.get(name, ""))
            self._want_steps()
        self.check_ensembles()
        self._load_callers(found)
        errors, self._held_back = self._held_back or [], None
        self._earlier = ()
        named = (model for model in self.models.values() if model.demand is not Demand.STEP)
        if need_one and not any(version.plans for model in named for version in model.versions.values()):
            raise errors[0] if errors else ModelError("None of the folder's models can be loaded.")
        for error in errors:
            logger.warning("Another version is served: %s", error)
        self.announce()
        self._started = True

    def _load_callers(self, found: Mapping[str, Stamp]) -> None:
        """No config says whom a Python model calls, so they go round for as long as any of them loads."""
        earlier = None
        while waiting := self._callers:
            self._callers, earlier = None if waiting == earlier else set(), waiting
            for name in sorted(waiting):
                self.update(name, found[name])
            self.check_ensembles()
        self._callers = None

    def scan(self) -> None:
        self._follow_repository() if self._watch else self._list_repository()

    def _follow_repository(self) -> None:
        """Acts on files that are as they were at the last call, so not on those that are being copied."""
        previous, found = self._last_scan, self._repository.scan()
        self._last_scan = found
        self.enrol(found)
        for name, stamp in found.items():
            model = self.models[name]
            due = stamp != model.stamp or (model.retry.failures and time.monotonic() >= model.retry.due)
            if due and stamp == previous.get(name) and model.is_wanted:
                self.update(name, stamp, only_settled=True).vouched = stamp
                # An ensemble and its steps may fit each other only when all have changed.
                if not model.ensemble and not any(name in self.models.steps_of(x) for x in self.models):
                    self.announce()
        for name in self.models.keys() - found.keys() - previous.keys():
            if self.models.pop(name).versions:
                logger.warning("Unloading %s, whose files are gone.", name)
            self._is_stale = True
        if self._is_stale:
            self.announce()

    def _list_repository(self) -> None:
        """Keeps the index true of the models that are not served, so that a client can find one to load."""
        found = self._repository.scan()
        gone = [name for name, model in self.models.items() if name not in found and not model.versions]
        for name in gone:
            del self.models[name]
        self.enrol(found)
        if self._is_stale or gone:
            self.announce()

    def enrol(self, found: Mapping[str, Stamp]) -> None:
        """Makes a record for each model that is new."""
        loads_unasked = self._watch or not self._started
        for name in (name for name in found if name not in self.models):
            is_named = loads_unasked and (self._named is None or name in self._named)
            self.models[name] = Record(Demand.NAMED if is_named else Demand.NONE)
            self._is_stale |= not is_named
        if loads_unasked:
            self._want_steps()

    def _want_steps(self) -> None:
        for name in [step for each in self.models for step in self.models.steps_of(each)]:
            if self.models[name].demand is Demand.NONE:
                self.models[name].demand = Demand.STEP

    def update(self, name: str, stamp: Stamp, only_settled: bool = False, config: str = "") -> Record:
        """An ensemble is only read here, and is loaded just before the next announcement."""
        model = self.models[name]
        model.override, model.ensemble = config or model.override_for(stamp), None
        try:
            entry = self._repository.entry(name, model.override)
            entry = _up_to(entry, model.pins.version) if model.pins.version else entry
        except Exception as problem:
            model.failures = {}
            self._record(name, "", problem, None)
        else:
            if only_settled and not all(version.stamp <= stamp for version in entry.versions):
                return model  # a copy has begun since the scan, while other models were loaded
            if entry.configuration.steps:
                model.ensemble = entry
            else:
                self._choose_versions(model, entry)
        if model.failures and not model.versions:
            self._take_over(name)
        may_pass = any(failure.code == UnavailableError.code for failure in model.failures.values())
        if stamp != model.stamp or not may_pass:
            model.retry.reset()
        if may_pass:
            model.retry.fail(time.monotonic())
        model.stamp, self._is_stale = stamp, True
        return model

    def _take_over(self, name: str) -> None:
        """The versions that the last coordinator served go on, as they would have under it."""
        model, wirings, offers = self.models[name], self._deployment.adopted, dict[str, list[Offer]]()
        for offer in self._earlier:
            wiring = wirings[offer.plan_id]
            if owner_of(wiring.name, self.models) == name and not offer.policy.steps:
                notes = tuple(note for note in offer.notes if note not in _pin_notes(model.pins))
                offers.setdefault(wiring.version, []).append(replace(offer, notes=notes))
        model.versions = {number: self._loader.take_over(own) for number, own in offers.items()}

    def check_ensembles(self) -> None:
        """Against their steps' models as those now are. A version that no longer fits them is withdrawn."""
        for name in with_steps(self.models, self.models.steps_of):
            model = self.models[name]
            if model.ensemble:
                self._choose_versions(model, model.ensemble)
            for number, loaded in list(model.versions.items()):
                stamp, configuration, steps = loaded.basis
                if steps and steps != self.models.find_steps(name, configuration.steps):
                    # Its newest config has failed, so the one that it is served with gets a try.
                    version, again = Version(number, configuration.folder, stamp), None
                    if not (model.ensemble and model.ensemble.configuration == configuration):
                        again = self._load(Entry(name, [version], configuration), version)
                    kept = model.versions | {number: again}
                    model.versions = {key: each for key, each in kept.items() if each is not None}

    def _choose_versions(self, model: Record, entry: Entry) -> None:
        """The newest that load, as many as its policy asks for."""
        earlier, model.failures = model.failures, {}
        kept: dict[str, LoadedVersion] = {}
        for version in entry.versions:
            if len(kept) == entry.configuration.newest:
                break
            wanted, loaded = self._basis(entry, version), model.versions.get(version.number)
            if version.number in earlier and earlier[version.number].tried == wanted:
                model.failures[version.number] = earlier[version.number]
            elif loaded is None or loaded.basis != wanted:
                loaded = self._load(entry, version) or loaded
            if loaded is not None:
                kept[version.number] = loaded
            elif version.number == model.pins.version:
                break  # no older one may stand in for it
        model.versions = kept or model.versions

    def _basis(self, entry: Entry, version: Version) -> Basis:
        steps = self.models.find_steps(entry.name, entry.configuration.steps)
        return Basis(version.stamp, entry.configuration, steps)

    def _load(self, entry: Entry, version: Version) -> LoadedVersion | None:
        basis, model = self._basis(entry, version), self.models[entry.name]
        try:
            with self._deployment.pinning(model.pins.replicas):
                loaded = self._loader.load(entry, version, basis.steps, self._offers())
            if taken := loaded.plans.keys() & self._names_served(but_for=entry.name):
                raise ModelError(f"Another model, or one of its signatures, is served as {min(taken)!r}.")
        except Exception as problem:
            if isinstance(problem, AbsentCallee) and self._callers is not None:
                self._callers.add(entry.name)
                return None
            self._record(
                entry.name, version.number, problem, None if isinstance(problem, UnavailableError) else basis
            )
            return None
        if self._started:
            logger.info("Loaded version %s of %s.", version.number, entry.name)
        return loaded

    def _offers(self) -> list[Offer]:
        return [offer for model in self.models.values() for offer in model.offers]

    def _names_served(self, but_for: str) -> set[str]:
        others = (model for name, model in self.models.items() if name != but_for)
        return {name for model in others for each in model.versions.values() for name in each.interfaces}

    def _record(self, name: str, version: str, problem: Exception, tried: Basis | None) -> None:
        error = as_error(problem)
        self.models[name].failures[version] = Failure(error.code, brief(error), tried)
        if self._held_back is not None:
            self._held_back.append(error)
        else:
            which = f"version {version} of {name}" if version else name
            logger.warning("Cannot load %s: %s", which, brief(error))

    def announce(self) -> None:
        self.check_ensembles()
        offers, absences = [], []
        for name, model in self.models.items():
            offers += [_with_notes(offer, model.pins) for offer in model.offers]
            absences += [Absence(name, version, failure.text) for version, failure in model.failures.items()]
            absences += [Absence(name, "", UNLOADED)] if not model.is_wanted else []
        models = self.models.items()
        requested = {name: (x.override, x.pins) for name, x in models if x.demand is Demand.REQUESTED}
        unloaded = frozenset(name for name, x in models if x.demand is Demand.UNLOADED)
        self._deployment.offer(Catalogue(offers, absences, requested, unloaded))
        self._is_stale = False


def _up_to(entry: Entry, pinned: str) -> Entry:
    """With the pinned version first, and then the older ones that its policy may choose from."""
    versions = {each.number: each for each in (*entry.versions, *entry.excluded)}
    if pinned not in versions:
        raise NotFoundError(f"{entry.name} has no version {pinned}; it has {versions_in_words(entry)}.")
    older = (each for each in entry.versions if int(each.number) < int(pinned))
    return replace(entry, versions=[versions[pinned], *older])


def versions_in_words(entry: Entry) -> str:
    numbers = sorted((each.number for each in (*entry.versions, *entry.excluded)), key=int)
    return ", ".join(numbers if len(numbers) <= 20 else ["...", *numbers[-20:]])


def _pin_notes(pins: Pins) -> list[str]:
    return [
        f"Pinned to {flag} {value}, until `dinfer load` is given {flag} default."
        for flag, value in (("--version", pins.version), ("--replicas", pins.replicas))
        if value is not None
    ]


def _with_notes(offer: Offer, pins: Pins) -> Offer:
    return replace(offer, notes=(*notes, *offer.notes)) if (notes := _pin_notes(pins)) else offer
