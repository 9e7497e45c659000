"""Keeps what is served in step with the repository. A version that serves goes only when another is ready."""

import logging
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dinfer.coordinator.deployment import Deployment
from dinfer.coordinator.versions import Defaults, LoadedVersion, VersionLoader
from dinfer.errors import Error, ForbiddenError, ModelError, NotFoundError, UnavailableError, brief, listing
from dinfer.gateway.catalogue import Absence, Catalogue
from dinfer.planner import Plan
from dinfer.repository import Configuration, Entry, Repository, Stamp, Version

if TYPE_CHECKING:
    from dinfer.coordinator.front import Front

logger = logging.getLogger(__name__)

# A worker with no model is kept for this long, since it still has the weights of its last ones.
_IDLE_WORKER_SECONDS = 300.0


class _Model:
    def __init__(self) -> None:
        self.versions: dict[str, LoadedVersion] = {}
        self.failures: dict[str, tuple[Error, Stamp | None, Configuration | None]] = {}
        """By version, with what was tried. That of the model as a whole has the empty version."""
        self.stamp: Stamp | None = None
        """Its files, when they were last acted on."""
        self.unloaded = False
        """By a client, so that it stays so until one loads it."""


class ModelManager:
    def __init__(
        self, repository: Repository, deployment: Deployment, front: "Front", defaults: Defaults
    ) -> None:
        self._repository, self._deployment, self._front = repository, deployment, front
        self._loader = VersionLoader(repository, deployment, front, defaults)
        self._changing = threading.Lock()
        self._models: dict[str, _Model] = {}
        self._last_scan: Mapping[str, Stamp] = {}
        self._vouched: set[Stamp] = set()  # files that the operator has had loaded, wherever they link to
        self._offered: set[str] = set()
        self._draining: set[str] = set()
        self._quiet = False  # while a failure will be raised, and so need not be logged

    @property
    def plans(self) -> dict[str, Plan]:
        """That of each model's newest version."""
        newest = (next(iter(model.versions.values()), None) for model in list(self._models.values()))
        return {name: plan for version in newest if version for name, plan in version.plans.items()}

    def load_all(self, need_one: bool) -> None:
        with self._changing:
            self._last_scan = self._repository.scan()
            self._quiet = need_one and len(self._last_scan) == 1
            failures = [self._update(name, stamp) for name, stamp in self._last_scan.items()]
            if need_one and not self.plans:
                raise (self._quiet and failures[0]) or ModelError(
                    "None of the folder's models can be loaded."
                )
            if self._quiet and failures[0]:
                logger.warning("An older version is served: %s", failures[0])
            self._quiet = False
            self._vouched.update(self._last_scan.values())
            self._deployment.trim(0)
            self._announce()

    def follow_repository(self) -> None:
        """Acts on files that are as they were at the last call, so not on those that are being copied."""
        with self._changing:
            previous, found = self._last_scan, self._repository.scan()
            self._last_scan = found
            for name, stamp in found.items():
                model = self._models.get(name, _Model())
                if stamp == previous.get(name) and stamp != model.stamp and not model.unloaded:
                    self._update(name, stamp)
                    self._vouched.add(stamp)
                    self._announce()
            for name in self._models.keys() - found.keys() - previous.keys():
                logger.warning("Unloading %s, whose files are gone.", name)
                del self._models[name]
                self._announce()

    def load(self, name: str) -> None:
        """A name is looked up among the repository's, and never made into a path."""
        with self._changing:
            found = self._repository.scan()
            if name not in found:
                raise NotFoundError(f"The repository has no model {name[:200]!r}; it has {listing(found)}.")
            if found[name] not in self._vouched and not self._repository.contains(found[name]):
                raise ForbiddenError(f"The files of {name!r} link to outside the repository.")
            model = self._models.setdefault(name, _Model())
            model.unloaded, model.failures = False, {}
            error = self._update(name, found[name])
            self._announce()
        if error:
            raise error

    def unload(self, name: str) -> None:
        with self._changing:
            if name not in self._models and name not in self._repository.scan():
                raise NotFoundError(f"There is no model {name[:200]!r}; there are {listing(self._models)}.")
            model = self._models.setdefault(name, _Model())
            model.unloaded, model.versions, model.failures = True, {}, {}
            self._announce()

    def remove_drained(self) -> None:
        if self._draining:
            for plan_id in self._front.drained(list(self._draining)):
                self._deployment.remove(plan_id)
                self._draining.discard(plan_id)

    def stop_idle_workers(self) -> None:
        with self._changing:
            self._deployment.trim(_IDLE_WORKER_SECONDS)

    def _update(self, name: str, stamp: Stamp) -> Error | None:
        """Gives the newest version's failure, if any."""
        model = self._models.setdefault(name, _Model())
        model.stamp, earlier, model.failures = stamp, model.failures, {}
        try:
            entry = self._repository.entry(name)
        except Error as error:
            self._record(name, "", error, None, None)
            return error
        kept: dict[str, LoadedVersion] = {}
        for version in entry.versions:
            if len(kept) == entry.configuration.newest:
                break
            wanted, loaded = (version.stamp, entry.configuration), model.versions.get(version.number)
            if version.number in earlier and earlier[version.number][1:] == wanted:
                model.failures[version.number] = earlier[version.number]
            elif loaded is None or (loaded.stamp, loaded.configuration) != wanted:
                loaded = self._load(entry, version) or loaded
            if loaded is not None:
                kept[version.number] = loaded
        model.versions = kept or model.versions
        return next((error for error, _, _ in model.failures.values()), None)

    def _load(self, entry: Entry, version: Version) -> LoadedVersion | None:
        replaces = bool(self._models[entry.name].versions)
        try:
            loaded = self._loader.load(entry, version, warm=replaces)
            others = (
                v
                for name, other in self._models.items()
                if name != entry.name
                for v in other.versions.values()
            )
            if taken := [name for other in others for name in other.plans if name in loaded.plans]:
                self._draining.update(offer.plan_id for offer in loaded.offers)
                raise ModelError(f"Another model, or one of its signatures, is served as {taken[0]!r}.")
        except Exception as problem:
            error = (
                problem
                if isinstance(problem, Error)
                else Error(f"{type(problem).__name__}: {brief(problem)}")
            )
            error.__cause__ = error.__cause__ or (None if error is problem else problem)
            lasting = not isinstance(error, UnavailableError)
            self._record(
                entry.name, version.number, error, version.stamp if lasting else None, entry.configuration
            )
            return None
        if self._offered or replaces:
            logger.warning("Loaded version %s of %s.", version.number, entry.name)
        return loaded

    def _record(
        self, name: str, version: str, error: Error, stamp: Stamp | None, configuration: Configuration | None
    ) -> None:
        self._models[name].failures[version] = error, stamp, configuration
        if not self._quiet:
            logger.warning("Cannot load %s%s: %s", f"version {version} of " if version else "", name, error)

    def _announce(self) -> None:
        offers, absences = [], []
        for name, model in self._models.items():
            offers += [offer for version in model.versions.values() for offer in version.offers]
            absences += [
                Absence(name, version, brief(error)) for version, (error, _, _) in model.failures.items()
            ]
            absences += [Absence(name, "", "unloaded")] if model.unloaded else []
        self._front.offer(Catalogue(offers, absences))
        offered = {offer.plan_id for offer in offers}
        self._draining |= self._offered - offered
        self._offered = offered
