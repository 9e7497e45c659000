"""Keeps what is served in step with the repository. A version that serves goes only when another is ready."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping
from queue import Empty

from dinfer import timers
from dinfer.client.messages import UNLOADED
from dinfer.compiler.planner import Plan
from dinfer.errors import (
    Error,
    ForbiddenError,
    ModelError,
    NotFoundError,
    UnavailableError,
    as_error,
    brief,
    from_code,
    listing,
)
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.records import Demand, Failure, Record, Records
from dinfer.serving.coordinator.models.versions import Basis, Defaults, LoadedVersion, VersionLoader
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.gateway.catalogue import Absence, Catalogue
from dinfer.serving.gateway.outbox import Command, Commands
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
        self._models = Records()
        self._last_scan: Mapping[str, Stamp] = {}
        self._watch, self._started = watch, False
        self._is_stale = False  # whether the catalogue lacks a change
        self._held_back: list[Error] | None = None  # failures that may be raised, and so are not yet logged

    @property
    def plans(self) -> dict[str, Plan]:
        """That of each model's newest version."""
        newest = (next(iter(model.versions.values()), None) for model in list(self._models.values()))
        return {name: plan for version in newest if version for name, plan in version.plans.items()}

    def load_all(self, need_one: bool, requested: Mapping[str, str]) -> None:
        """`requested` is what clients had an earlier coordinator load."""
        found = self._last_scan = self._repository.scan()
        self._enrol(found)
        for name, stamp in found.items():
            self._models[name].vouched = stamp
            if name in requested:
                self._models[name].demand = Demand.REQUESTED
        self._held_back = [] if need_one and len(found) == 1 else None
        while due := [
            name for name, model in self._models.items() if model.is_wanted and model.stamp is None
        ]:
            for name in due:
                self._update(name, found[name], config=requested.get(name, ""))
            self._want_steps()
        self._check_ensembles()
        errors, self._held_back = self._held_back or [], None
        if need_one and not any(x.versions for x in self._models.values() if x.demand is not Demand.STEP):
            raise errors[0] if errors else ModelError("None of the folder's models can be loaded.")
        for error in errors:
            logger.warning("Another version is served: %s", error)
        self._announce()
        self._started = True

    def keep_up(self, commands: Commands) -> None:
        """Obeys clients and follows the repository, until it is given None."""
        reported, due = "", time.monotonic() + timers.WATCH.seconds
        while True:
            with contextlib.suppress(Empty):
                if (asked := commands.get(timeout=max(due - time.monotonic(), 0))) is None:
                    return
                self._obey(*asked)
            if time.monotonic() >= due:
                try:
                    self.follow_repository() if self._watch else self.list_repository()
                    reported = ""
                except Exception as error:
                    if commands.empty() and brief(error) != reported:  # or the server may be stopping
                        logger.warning("%s", reported := brief(error))
                due = time.monotonic() + timers.WATCH.seconds

    def _obey(self, command: Command, answer: Callable[[Error | None], None]) -> None:
        failure = None
        try:
            if command.action == "load":
                self.load(command.model, command.config)
            else:
                self.unload(command.model, command.with_steps)
        except Exception as error:
            failure = as_error(error)
        in_background("answer", lambda: _tell(answer, failure))  # its gateway may have frozen

    def follow_repository(self) -> None:
        """Acts on files that are as they were at the last call, so not on those that are being copied."""
        previous, found = self._last_scan, self._repository.scan()
        self._last_scan = found
        self._enrol(found)
        for name, stamp in found.items():
            model = self._models[name]
            due = stamp != model.stamp or (model.retry.failures and time.monotonic() >= model.retry.due)
            if due and stamp == previous.get(name) and model.is_wanted:
                self._update(name, stamp, only_settled=True).vouched = stamp
                # An ensemble and its steps may fit each other only when all have changed.
                if not model.ensemble and not any(name in self._models.steps_of(x) for x in self._models):
                    self._announce()
        for name in self._models.keys() - found.keys() - previous.keys():
            if self._models.pop(name).versions:
                logger.warning("Unloading %s, whose files are gone.", name)
            self._is_stale = True
        if self._is_stale:
            self._announce()

    def list_repository(self) -> None:
        """Keeps the index true of the models that are not served, so that a client can find one to load."""
        found = self._repository.scan()
        gone = [name for name, model in self._models.items() if name not in found and not model.versions]
        for name in gone:
            del self._models[name]
        self._enrol(found)
        if self._is_stale or gone:
            self._announce()

    def load(self, name: str, config: str = "") -> None:
        """With its steps. A name is looked up among the repository's, and never made into a path."""
        found = self._repository.scan()
        if name not in found:
            raise NotFoundError(f"The repository has no model {name[:200]!r}; it has {listing(found)}.")
        self._enrol(found)

        def steps_of(each: str) -> list[str]:
            if found[each] != self._models[each].vouched and not self._repository.contains(found[each]):
                raise ForbiddenError(f"The files of {each!r} link to outside the repository.")
            override = config if config and each == name else self._override_for(each, found[each])
            try:
                steps = self._repository.entry(each, override).configuration.steps
            except Error:
                if config and each == name:
                    raise
                return []  # its load records that
            return [owner for step in steps if (owner := owner_of(step.model, found)) in found]

        model = self._models[name]
        earlier = self._override_for(name, found[name])
        for each in with_steps([name], steps_of):
            own = self._models[each]
            own.demand = Demand.REQUESTED if each == name else own.demand if own.is_wanted else Demand.STEP
            own.failures = {}
            self._repository.trust(found[each])
            self._update(each, found[each], config=config if each == name else "")
        self._announce()
        if failure := next(iter(model.failures.values()), None):
            model.override = earlier
            if config and model.versions:  # which go on with the config that they have
                self._update(name, found[name])
                self._announce()
            raise from_code(failure.code, failure.text)

    def unload(self, name: str, with_its_steps: bool = False) -> None:
        if name not in self._models and name not in self._repository.scan():
            raise NotFoundError(f"There is no model {name[:200]!r}; there are {listing(self._models)}.")
        models = self._models
        models.setdefault(name, Record(Demand.NONE))
        steps = with_steps([name], models.steps_of) if with_its_steps else []
        models[name].unload(Demand.UNLOADED)
        others = (key for key, model in models.items() if model.demand is not Demand.STEP or key not in steps)
        for step in set(steps) - set(with_steps(others, models.steps_of)):
            if models[step].demand is Demand.STEP:
                models[step].unload(Demand.NONE)
        self._announce()
        logger.info("Unloaded %s.", name)

    def _enrol(self, found: Mapping[str, Stamp]) -> None:
        """Makes a record for each model that is new."""
        loads_unasked = self._watch or not self._started
        for name in (name for name in found if name not in self._models):
            is_named = loads_unasked and (self._named is None or name in self._named)
            self._models[name] = Record(Demand.NAMED if is_named else Demand.NONE)
            self._is_stale |= not is_named
        if loads_unasked:
            self._want_steps()

    def _want_steps(self) -> None:
        for name in [step for each in self._models for step in self._models.steps_of(each)]:
            if self._models[name].demand is Demand.NONE:
                self._models[name].demand = Demand.STEP

    def _override_for(self, name: str, stamp: Stamp) -> str:
        return self._models[name].override if stamp == self._models[name].stamp else ""

    def _update(self, name: str, stamp: Stamp, only_settled: bool = False, config: str = "") -> Record:
        """An ensemble is only read here, and is loaded just before the next announcement."""
        model = self._models[name]
        model.override, model.ensemble = config or self._override_for(name, stamp), None
        try:
            entry = self._repository.entry(name, model.override)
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
        may_pass = any(failure.code == UnavailableError.code for failure in model.failures.values())
        if stamp != model.stamp or not may_pass:
            model.retry.reset()
        if may_pass:
            model.retry.fail(time.monotonic())
        model.stamp, self._is_stale = stamp, True
        return model

    def _check_ensembles(self) -> None:
        """Against their steps' models as those now are. A version that no longer fits them is withdrawn."""
        for name in with_steps(self._models, self._models.steps_of):
            model = self._models[name]
            if model.ensemble:
                self._choose_versions(model, model.ensemble)
            for number, loaded in list(model.versions.items()):
                stamp, configuration, steps = loaded.basis
                if steps and steps != self._models.find_steps(name, configuration.steps):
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
        model.versions = kept or model.versions

    def _basis(self, entry: Entry, version: Version) -> Basis:
        steps = self._models.find_steps(entry.name, entry.configuration.steps)
        return Basis(version.stamp, entry.configuration, steps)

    def _load(self, entry: Entry, version: Version) -> LoadedVersion | None:
        basis = self._basis(entry, version)
        try:
            loaded = self._loader.load(entry, version, basis.steps, bool(self._models[entry.name].versions))
            if taken := loaded.plans.keys() & self._names_served(but_for=entry.name):
                raise ModelError(f"Another model, or one of its signatures, is served as {min(taken)!r}.")
        except Exception as problem:
            self._record(
                entry.name, version.number, problem, None if isinstance(problem, UnavailableError) else basis
            )
            return None
        if self._started:
            logger.info("Loaded version %s of %s.", version.number, entry.name)
        return loaded

    def _names_served(self, but_for: str) -> set[str]:
        others = (model for name, model in self._models.items() if name != but_for)
        return {name for model in others for version in model.versions.values() for name in version.plans}

    def _record(self, name: str, version: str, problem: Exception, tried: Basis | None) -> None:
        error = as_error(problem)
        self._models[name].failures[version] = Failure(error.code, brief(error), tried)
        if self._held_back is not None:
            self._held_back.append(error)
        else:
            which = f"version {version} of {name}" if version else name
            logger.warning("Cannot load %s: %s", which, brief(error))

    def _announce(self) -> None:
        self._check_ensembles()
        offers, absences = [], []
        for name, model in self._models.items():
            offers += [offer for version in model.versions.values() for offer in version.offers]
            absences += [Absence(name, version, failure.text) for version, failure in model.failures.items()]
            absences += [Absence(name, "", UNLOADED)] if not model.is_wanted else []
        requested = {name: x.override for name, x in self._models.items() if x.demand is Demand.REQUESTED}
        self._deployment.offer(Catalogue(offers, absences, requested))
        self._is_stale = False


def _tell(answer: Callable[[Error | None], None], failure: Error | None) -> None:
    with contextlib.suppress(Error):
        answer(failure)
