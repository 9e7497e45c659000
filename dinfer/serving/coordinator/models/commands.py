"""Carries out clients' loads and unloads, between the scans of the repository."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from queue import Empty
from typing import Any

from dinfer import timers
from dinfer.errors import (
    Error,
    ForbiddenError,
    ModelError,
    NotFoundError,
    UnavailableError,
    UsageError,
    as_error,
    brief,
    from_code,
    listing,
)
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.manager import ModelManager, versions_in_words
from dinfer.serving.coordinator.models.records import Demand, Record
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.gateway.catalogue import Replicas
from dinfer.serving.gateway.outbox import Command, Commands
from dinfer.serving.repository import Repository, Stamp
from dinfer.serving.repository.dependencies import owner_of, with_steps

logger = logging.getLogger(__name__)

_SCALING_POLL_SECONDS = 0.1

_Answer = Callable[[Error | None], None]


@dataclass(eq=False)
class _Scaling:
    """A load whose client waits for its replicas. Other commands do not, since a node may take minutes."""

    model: str
    wanted: Replicas | None
    earlier: Replicas | None
    """The pin to go back to if they do not come."""
    deadline: float
    begun: set[str] = field(default_factory=set)
    """The ids of the plans that have been told."""


class ModelControl:
    def __init__(self, manager: ModelManager, repository: Repository, deployment: Deployment) -> None:
        self._manager, self._repository, self._deployment = manager, repository, deployment
        self._models = manager.models
        self._scalings: dict[_Scaling, _Answer] = {}

    def keep_up(self, commands: Commands) -> None:
        """Obeys clients and follows the repository, until it is given None."""
        reported, due = "", time.monotonic() + timers.WATCH.seconds
        while True:
            seconds = _SCALING_POLL_SECONDS if self._scalings else max(due - time.monotonic(), 0)
            with contextlib.suppress(Empty):
                if (asked := commands.get(timeout=seconds)) is None:
                    break
                self._obey(*asked)
            self._follow_scalings()
            if time.monotonic() >= due:
                try:
                    self._manager.scan()
                    reported = ""
                except Exception as error:
                    if commands.empty() and brief(error) != reported:  # or the server may be stopping
                        logger.warning("%s", reported := brief(error))
                due = time.monotonic() + timers.WATCH.seconds
        for answer in self._scalings.values():
            _tell(answer, UnavailableError("The server is stopping."))

    def _obey(self, command: Command, answer: _Answer) -> None:
        failure = None
        try:
            if command.action == "unload":
                self._unload(command.model, command.with_steps)
            elif scaling := self._load(command.model, command.config, command.pins):
                self._scalings[scaling] = answer
                return
        except Exception as error:
            failure = as_error(error)
        _tell(answer, failure)

    def _follow_scalings(self) -> None:
        for scaling in list(self._scalings):
            try:
                if self._advance(scaling):
                    _tell(self._scalings.pop(scaling), None)
            except Exception as error:
                with contextlib.suppress(Error):  # the server is stopping
                    self._manager.announce()
                _tell(self._scalings.pop(scaling), as_error(error))

    def _load(self, name: str, config: str, pins: Mapping[str, Any]) -> _Scaling | None:
        """A name is looked up among the repository's, and never made into a path."""
        is_served = name in self._models and bool(self._models[name].versions)
        # To scale a model must not release whatever has come to be in its folder.
        reads_files = not is_served or bool(config) or pins.keys() != {"replicas"}
        if reads_files:
            if name not in (found := self._repository.scan()):
                raise NotFoundError(f"The repository has no model {name[:200]!r}; it has {listing(found)}.")
            self._manager.enrol(found)
        with self._announcing(undo=bool(config or pins)):
            model = self._models[name]
            earlier, model.pins = model.pins.replicas, model.pins._replace(**pins)
            if reads_files:
                self._read(name, config, found, guards_ensembles="version" in pins)
            scaling = self._scale(name, earlier) if "replicas" in pins else None
            model.demand = Demand.REQUESTED
        for what, value in pins.items():
            action = (
                f"Unpinned the {what} of {name}"
                if value is None
                else f"Pinned the {what} of {name} to {value}"
            )
            logger.info("%s.", action)
        return scaling

    @contextlib.contextmanager
    def _announcing(self, undo: bool) -> Iterator[None]:
        """Until the announcement, the plans of before still serve. So putting back the records undoes all."""
        before = {name: model.copy() for name, model in self._models.items()} if undo else {}
        try:
            yield
        except Exception:
            self._models.update(before)
            raise
        finally:
            self._manager.announce()

    def _read(self, name: str, config: str, found: Mapping[str, Stamp], guards_ensembles: bool) -> None:
        """Loads it, with its steps, from the files as they are now."""

        def steps_of(each: str) -> list[str]:
            own = self._models[each]
            if found[each] != own.vouched and not self._repository.contains(found[each]):
                raise ForbiddenError(f"The files of {each!r} link to outside the repository.")
            override = config if config and each == name else own.override_for(found[each])
            try:
                steps = self._repository.entry(each, override).configuration.steps
            except Error:
                if config and each == name:
                    raise
                return []  # its load records that
            return [owner for step in steps if (owner := owner_of(step.model, found)) in found]

        served = [key for key, each in self._models.items() if each.versions] if guards_ensembles else []
        for each in with_steps([name], steps_of):
            own = self._models[each]
            own.demand = Demand.REQUESTED if each == name else own.demand if own.is_wanted else Demand.STEP
            own.failures = {}
            self._repository.trust(found[each])
            self._manager.update(each, found[each], config=config if each == name else "")
        self._manager.check_ensembles()
        self._check_loaded(name)
        for key in (key for key in served if not self._models[key].versions):
            reason = next((failure.text for failure in self._models[key].failures.values()), "")
            raise ModelError(f"That version of {name} would stop the ensemble {key}. {reason}")

    def _check_loaded(self, name: str) -> None:
        """A version that is older than the pinned one cannot keep that from being served."""
        model = self._models[name]
        for version, failure in model.failures.items():
            if version == model.pins.version:
                present = versions_in_words(self._repository.entry(name, model.override))
                text = f"Version {version} of {name}, whose versions are {present}, cannot be loaded. "
                raise from_code(failure.code, text + failure.text)
            if not (version and model.pins.version):
                raise from_code(failure.code, failure.text)

    def _scale(self, name: str, earlier: Replicas | None) -> _Scaling | None:
        """It gives None if the replicas are there at once."""
        model = self._models[name]
        if not all(version.plans for version in model.versions.values()):
            raise UsageError(f"{name} cannot be scaled, since its files no longer load. Load it first.")
        if model.pins.replicas:
            if steps := list(dict.fromkeys(self._models.steps_of(name, as_served=True))):
                text = f"{name} is an ensemble, and has no workers. Scale its steps: {listing(steps)}."
                raise UsageError(text)
            self._deployment.check_scalable([offer.plan_id for offer in model.offers])
        scaling = _Scaling(name, model.pins.replicas, earlier, time.monotonic() + timers.NEW_NODE.seconds)
        if self._advance(scaling):
            return None
        # A count that was never reached is none to go back to.
        scaling.earlier = next((each.earlier for each in self._scalings if each.model == name), earlier)
        return scaling

    def _advance(self, scaling: _Scaling) -> bool:
        """Whether the versions that are now served have the replicas. A failure puts the earlier pin back."""
        model = self._models.get(scaling.model)
        if model is None or not model.versions or model.pins.replicas != scaling.wanted:
            raise UnavailableError(
                f"{scaling.model} was scaled again or unloaded before it had the replicas."
            )
        plan_ids = [offer.plan_id for offer in model.offers]
        try:
            for key in plan_ids:  # in turn, so that the later ones can share the workers of the first
                if key not in scaling.begun:
                    self._deployment.scale(key, scaling.wanted)
                    scaling.begun.add(key)
                if not self._deployment.is_scaled(key):
                    if time.monotonic() < scaling.deadline:
                        return False
                    raise UnavailableError(
                        f"The replicas have not started in {timers.NEW_NODE.seconds:.0f} s."
                    )
        except Error:
            model.pins = model.pins._replace(replicas=scaling.earlier)
            for key in plan_ids:
                with contextlib.suppress(Error):
                    self._deployment.scale(key, scaling.earlier)
            raise
        return True

    def _unload(self, name: str, with_its_steps: bool) -> None:
        models = self._models
        if name not in models and name not in self._repository.scan():
            raise NotFoundError(f"There is no model {name[:200]!r}; there are {listing(models)}.")
        models.setdefault(name, Record(Demand.NONE))
        steps = with_steps([name], models.steps_of) if with_its_steps else []
        models[name].unload(Demand.UNLOADED)
        others = (key for key, model in models.items() if model.demand is not Demand.STEP or key not in steps)
        for step in set(steps) - set(with_steps(others, models.steps_of)):
            if models[step].demand is Demand.STEP:
                models[step].unload(Demand.NONE)
        self._manager.announce()
        logger.info("Unloaded %s.", name)


def _tell(answer: _Answer, failure: Error | None) -> None:
    def tell() -> None:
        with contextlib.suppress(Error):
            answer(failure)

    in_background("answer", tell)  # its gateway may have frozen
