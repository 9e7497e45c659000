"""Keeps what is served in step with the repository. A version that serves goes only when another is ready."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from queue import Empty
from typing import NamedTuple

from dinfer.backoff import Backoff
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
from dinfer.serving.coordinator.models.versions import Defaults, LoadedVersion, VersionLoader
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.gateway.catalogue import Absence, Catalogue
from dinfer.serving.gateway.outbox import Command, Commands
from dinfer.serving.repository import Configuration, Entry, Repository, Stamp, Version

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0


class _Failure(NamedTuple):
    """It does not keep the error, whose traceback would keep the model's weights."""

    code: str
    text: str
    tried: tuple[Stamp, Configuration] | None
    """None if the same files may do better next time."""


class _Model:
    def __init__(self) -> None:
        self.versions: dict[str, LoadedVersion] = {}
        """The newest first."""
        self.failures: dict[str, _Failure] = {}
        """By version. That of the model as a whole has the empty version."""
        self.stamp: Stamp | None = None
        """Its files, when they were last acted on."""
        self.vouched: Stamp | None = None
        """Its files when the operator, and not a client, had them loaded. They may link anywhere."""
        self.unloaded = False
        """It stays so until a client loads it."""
        self.retry = Backoff(2.0, 300.0)
        """For a failure that may pass."""


class ModelManager:
    """It writes the plans and the catalogue of the desired state. One thread at a time may use it."""

    def __init__(self, repository: Repository, deployment: Deployment, defaults: Defaults) -> None:
        self._repository, self._deployment = repository, deployment
        self._loader = VersionLoader(repository, deployment, defaults)
        self._models: dict[str, _Model] = {}
        self._last_scan: Mapping[str, Stamp] = {}
        self._started = False
        self._held_back: list[Error] | None = None  # failures that may be raised, and so are not yet logged

    @property
    def plans(self) -> dict[str, Plan]:
        """That of each model's newest version."""
        newest = (next(iter(model.versions.values()), None) for model in list(self._models.values()))
        return {name: plan for version in newest if version for name, plan in version.plans.items()}

    def load_all(self, need_one: bool) -> None:
        self._last_scan = self._repository.scan()
        self._held_back = [] if need_one and len(self._last_scan) == 1 else None
        for name, stamp in self._last_scan.items():
            self._update(name, stamp).vouched = stamp
        errors, self._held_back = self._held_back or [], None
        if need_one and not self.plans:
            raise errors[0] if errors else ModelError("None of the folder's models can be loaded.")
        for error in errors:
            logger.warning("Another version is served: %s", error)
        self._announce()
        self._started = True

    def keep_up(self, commands: Commands, watch: bool) -> None:
        """Obeys clients and follows the repository, until it is given None."""
        reported, due = "", time.monotonic() + WATCH_SECONDS
        while True:
            with contextlib.suppress(Empty):
                if (asked := commands.get(timeout=max(due - time.monotonic(), 0))) is None:
                    return
                self._obey(*asked)
            if time.monotonic() >= due:
                try:
                    self.follow_repository() if watch else self.list_repository()
                    reported = ""
                except Exception as error:
                    if commands.empty() and brief(error) != reported:  # or the server may be stopping
                        logger.warning("%s", reported := brief(error))
                due = time.monotonic() + WATCH_SECONDS

    def _obey(self, command: Command, answer: Callable[[Error | None], None]) -> None:
        failure = None
        try:
            (self.load if command.action == "load" else self.unload)(command.model)
        except Exception as error:
            failure = as_error(error)
        in_background("answer", lambda: _tell(answer, failure))  # its gateway may have frozen

    def follow_repository(self) -> None:
        """Acts on files that are as they were at the last call, so not on those that are being copied."""
        previous, found = self._last_scan, self._repository.scan()
        self._last_scan = found
        for name, stamp in found.items():
            model = self._models.get(name, _Model())
            due = stamp != model.stamp or (model.retry.failures and time.monotonic() >= model.retry.due)
            if due and stamp == previous.get(name) and not model.unloaded:
                self._update(name, stamp, only_settled=True).vouched = stamp
                self._announce()
        for name in self._models.keys() - found.keys() - previous.keys():
            logger.warning("Unloading %s, whose files are gone.", name)
            del self._models[name]
            self._announce()

    def list_repository(self) -> None:
        """Keeps the index true of the models that are not served, so that a client can find one to load."""
        found = self._repository.scan()
        new = found.keys() - self._models.keys()
        gone = [name for name, model in self._models.items() if name not in found and not model.versions]
        for name in new:
            self._models.setdefault(name, _Model()).unloaded = True
        for name in gone:
            del self._models[name]
        if new or gone:
            self._announce()

    def load(self, name: str) -> None:
        """A name is looked up among the repository's, and never made into a path."""
        found = self._repository.scan()
        if name not in found:
            raise NotFoundError(f"The repository has no model {name[:200]!r}; it has {listing(found)}.")
        model = self._models.get(name, _Model())
        if found[name] != model.vouched and not self._repository.contains(found[name]):
            raise ForbiddenError(f"The files of {name!r} link to outside the repository.")
        model.unloaded, model.failures = False, {}
        self._repository.trust(found[name])
        failures = list(self._update(name, found[name]).failures.values())
        self._announce()
        if failures:
            raise from_code(failures[0].code, failures[0].text)

    def unload(self, name: str) -> None:
        if name not in self._models and name not in self._repository.scan():
            raise NotFoundError(f"There is no model {name[:200]!r}; there are {listing(self._models)}.")
        model = self._models.setdefault(name, _Model())
        model.unloaded, model.versions, model.failures = True, {}, {}
        self._announce()
        logger.info("Unloaded %s.", name)

    def _update(self, name: str, stamp: Stamp, only_settled: bool = False) -> _Model:
        model = self._models.setdefault(name, _Model())
        try:
            entry = self._repository.entry(name)
        except Exception as problem:
            model.failures = {}
            self._record(name, "", problem, None)
        else:
            if only_settled and not all(version.stamp <= stamp for version in entry.versions):
                return model  # a copy has begun since the scan, while other models were loaded
            self._choose_versions(model, entry)
        may_pass = any(failure.code == UnavailableError.code for failure in model.failures.values())
        if stamp != model.stamp or not may_pass:
            model.retry.reset()
        if may_pass:
            model.retry.fail(time.monotonic())
        model.stamp = stamp
        return model

    def _choose_versions(self, model: _Model, entry: Entry) -> None:
        """The newest that load, as many as its policy asks for."""
        earlier, model.failures = model.failures, {}
        kept: dict[str, LoadedVersion] = {}
        for version in entry.versions:
            if len(kept) == entry.configuration.newest:
                break
            wanted, loaded = (version.stamp, entry.configuration), model.versions.get(version.number)
            if version.number in earlier and earlier[version.number].tried == wanted:
                model.failures[version.number] = earlier[version.number]
            elif loaded is None or (loaded.stamp, loaded.configuration) != wanted:
                loaded = self._load(entry, version) or loaded
            if loaded is not None:
                kept[version.number] = loaded
        model.versions = kept or model.versions

    def _load(self, entry: Entry, version: Version) -> LoadedVersion | None:
        try:
            loaded = self._loader.load(entry, version, warm=bool(self._models[entry.name].versions))
            if taken := loaded.plans.keys() & self._names_served(but_for=entry.name):
                raise ModelError(f"Another model, or one of its signatures, is served as {min(taken)!r}.")
        except Exception as problem:
            tried = None if isinstance(problem, UnavailableError) else (version.stamp, entry.configuration)
            self._record(entry.name, version.number, problem, tried)
            return None
        if self._started:
            logger.info("Loaded version %s of %s.", version.number, entry.name)
        return loaded

    def _names_served(self, but_for: str) -> set[str]:
        others = (model for name, model in self._models.items() if name != but_for)
        return {name for model in others for version in model.versions.values() for name in version.plans}

    def _record(
        self, name: str, version: str, problem: Exception, tried: tuple[Stamp, Configuration] | None
    ) -> None:
        error = as_error(problem)
        self._models[name].failures[version] = _Failure(error.code, brief(error), tried)
        if self._held_back is not None:
            self._held_back.append(error)
        else:
            which = f"version {version} of {name}" if version else name
            logger.warning("Cannot load %s: %s", which, brief(error))

    def _announce(self) -> None:
        offers, absences = [], []
        for name, model in self._models.items():
            offers += [offer for version in model.versions.values() for offer in version.offers]
            absences += [Absence(name, version, failure.text) for version, failure in model.failures.items()]
            absences += [Absence(name, "", UNLOADED)] if model.unloaded else []
        self._deployment.offer(Catalogue(offers, absences))


def _tell(answer: Callable[[Error | None], None], failure: Error | None) -> None:
    with contextlib.suppress(Error):
        answer(failure)
