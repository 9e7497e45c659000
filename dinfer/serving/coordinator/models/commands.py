"""Carries out clients' loads and unloads, between the scans of the repository."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from queue import Empty
from typing import Any

from dinfer import timers
from dinfer.errors import (
    Error,
    ForbiddenError,
    ModelError,
    NotFoundError,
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
from dinfer.serving.gateway.outbox import Command, Commands
from dinfer.serving.repository import Repository, Stamp
from dinfer.serving.repository.dependencies import owner_of, with_steps

logger = logging.getLogger(__name__)


class ModelControl:
    def __init__(self, manager: ModelManager, repository: Repository, deployment: Deployment) -> None:
        self._manager, self._repository, self._deployment = manager, repository, deployment
        self._models = manager.models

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
                    self._manager.scan()
                    reported = ""
                except Exception as error:
                    if commands.empty() and brief(error) != reported:  # or the server may be stopping
                        logger.warning("%s", reported := brief(error))
                due = time.monotonic() + timers.WATCH.seconds

    def _obey(self, command: Command, answer: Callable[[Error | None], None]) -> None:
        failure = None
        try:
            if command.action == "load":
                self._load(command.model, command.config, command.pins)
            else:
                self._unload(command.model, command.with_steps)
        except Exception as error:
            failure = as_error(error)
        in_background("answer", lambda: _tell(answer, failure))  # its gateway may have frozen

    def _load(self, name: str, config: str, pins: Mapping[str, Any]) -> None:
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
            model.pins = model.pins._replace(**pins)
            if reads_files:
                self._read(name, config, found, guards_ensembles="version" in pins)
            if "replicas" in pins:
                self._scale(name)
            model.demand = Demand.REQUESTED
        for what, value in pins.items():
            action = (
                f"Unpinned the {what} of {name}"
                if value is None
                else f"Pinned the {what} of {name} to {value}"
            )
            logger.info("%s.", action)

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

    def _scale(self, name: str) -> None:
        model = self._models[name]
        if model.pins.replicas and (steps := self._models.steps_of(name, as_served=True)):
            steps = list(dict.fromkeys(steps))
            raise UsageError(f"{name} is an ensemble, and has no workers. Scale its steps: {listing(steps)}.")
        self._deployment.scale([offer.plan_id for offer in model.offers], model.pins.replicas)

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


def _tell(answer: Callable[[Error | None], None], failure: Error | None) -> None:
    with contextlib.suppress(Error):
        answer(failure)
