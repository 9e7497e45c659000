"""The deployments on a Ray, as the names of their actors show them."""

import itertools
import logging
import re
import time
from typing import Any

from dinfer.errors import Error, UnavailableError, UsageError
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.actors import COORDINATOR

logger = logging.getLogger(__name__)

# Every release must find the deployments of earlier ones, if only to stop them.
NAMESPACE = "dinfer/1/"
NAME_LOCK = "lease"

LOST_NODE_SECONDS = 120.0  # for Ray to give one up
_ANSWER_SECONDS, _POLL_SECONDS = 3.0, 0.5


def deployment_name(given: str | None, model: str) -> str:
    if given is None:
        return _choose_name(model)
    if not re.fullmatch(r"\w[\w.-]{0,99}", given):
        raise UsageError(f"A deployment's name has up to 100 letters, digits and _.-; not {given[:120]!r}.")
    return given


def _choose_name(model: str) -> str:
    """MODEL, MODEL-2 and so on: one that has lost its coordinator, or else the first that is free."""
    stem, known = re.sub(r"[^\w.-]", "_", model).lstrip(".-")[:90] or "model", deployments()
    for name in known:
        if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) and not has_coordinator(name):
            return name
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in known)


def deployments() -> list[str]:
    spaces = {entry["namespace"] for entry in actors.named()}
    return sorted(space.removeprefix(NAMESPACE) for space in spaces if space.startswith(NAMESPACE))


def has_coordinator(name: str) -> bool:
    """A detached one that is silent is waited for: Ray is restarting it, or is about to give up its node."""
    deadline, said = time.monotonic() + LOST_NODE_SECONDS, False
    while detached := members(name, COORDINATOR):
        if any(map(answers, detached)) or time.monotonic() > deadline:
            return True
        said = said or announce_wait(name)
        time.sleep(_POLL_SECONDS)
    return any(map(answers, members(name, NAME_LOCK)))


def announce_wait(name: str) -> bool:
    logger.info("Waiting for Ray to find out whether the coordinator of %r is lost", name)
    return True


def members(name: str, role: str) -> list[Any]:
    space = NAMESPACE + name
    names = [entry["name"] for entry in actors.named() if entry["namespace"] == space]
    found = [actors.find(each, space) for each in names if each.split()[0] == role]
    return [actor for actor in found if actor is not None]


def answers(actor: Any) -> bool:
    try:
        actors.result(actors.submit(actor, "__ray_ready__"), "an actor", _ANSWER_SECONDS)
    except Error:
        return False
    return True


def already_running(name: str) -> Error:
    return UnavailableError(
        f"The deployment {name!r} is running already. Remove it with `dinfer stop {name}`, "
        "or give another name to --deployment."
    )


def left_running(name: str | None) -> str:
    return f"The deployment {name!r} goes on with no coordinator. `dinfer stop {name}` removes it."
