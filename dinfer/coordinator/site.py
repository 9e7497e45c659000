"""A deployment's place on a Ray. Named, its actors outlive their coordinator and can be found again."""

import contextlib
import itertools
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator import actors, portable
from dinfer.coordinator.actors import COORDINATOR, GATEWAY, WORKER
from dinfer.coordinator.resources import Resources
from dinfer.coordinator.survey import Survey
from dinfer.errors import Error, NotFoundError, UnavailableError, UsageError, listing
from dinfer.runtime.settings import DRAIN_SECONDS

# Every release must find the deployments of earlier ones, if only to stop them.
_NAMESPACE = "dinfer/1/"
_LEASE = "lease"

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 3.0
# For Ray to see that a lease's coordinator has died, or that its node has.
_CRASH_SECONDS, _LOST_NODE_SECONDS = 3.0, 120.0


class Site:
    def __init__(self, survey: Survey, name: str | None = None) -> None:
        """With no name, its actors end with this process."""
        self.survey, self.name = survey, name
        self.revoked = threading.Event()
        """Set when `dinfer stop` has asked for its end."""

    def launch(
        self,
        role: str,
        choice: BackendChoice,
        resources: Resources | None,
        node: str = "",
        arguments: Sequence[Any] = (),
    ) -> Any:
        if self.revoked.is_set():
            raise UnavailableError("The deployment has been stopped.")
        options = self.survey.options(choice, node)
        if self.name is not None:
            label = role if role == COORDINATOR else f"{role} {secrets.token_hex(4)}"
            options |= {"name": label, "namespace": _NAMESPACE + self.name, "lifetime": "detached"}
        return actors.launch(role, resources, node, arguments, **options)

    def members(self, role: str) -> list[Any]:
        return [] if self.name is None else _members(self.name, role)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Meanwhile no other coordinator can have this name."""
        if self.name is None:
            yield
            return
        lease, released = _take_lease(self.name), threading.Event()
        threading.Thread(target=self._watch, args=(lease, released), name="dinfer-lease", daemon=True).start()
        try:
            yield
        finally:
            released.set()
            actors.kill(lease)

    def _watch(self, lease: Any, released: threading.Event) -> None:
        while not released.wait(_POLL_SECONDS):
            with contextlib.suppress(Error):
                try:
                    revoked = actors.call(lease, "is_revoked", (), "The lease")
                except actors.ActorLost:  # it is being restarted, or `remove` has lost patience
                    revoked = not self.members(_LEASE)
                if revoked:
                    self.revoked.set()


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise UsageError(f"A deployment's name has up to 100 letters, digits and _.-; not {name[:120]!r}.")


def choose_name(model: str) -> str:
    """MODEL, MODEL-2 and so on: one that has lost its coordinator, or else the first that is free."""
    stem, known = re.sub(r"[^\w.-]", "_", model).lstrip(".-")[:90] or "model", deployments()
    for name in known:
        if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) and not has_coordinator(name):
            return name
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in known)


def deployments() -> list[str]:
    spaces = {entry["namespace"] for entry in actors.named()}
    return sorted(space.removeprefix(_NAMESPACE) for space in spaces if space.startswith(_NAMESPACE))


def has_coordinator(name: str) -> bool:
    """One that Ray is restarting counts."""
    return bool(_members(name, COORDINATOR)) or any(map(_answers, _members(name, _LEASE)))


def remove(name: str | None) -> str:
    """Lets the requests under way finish, and gives the name. Only one of several needs naming."""
    known = deployments()
    if name is None and len(known) > 1:
        raise UsageError(f"This Ray has the deployments {listing(known)}; name the one to stop.")
    if not known or name not in (None, *known):
        which = "" if name is None else f" {name[:120]!r}"
        raise NotFoundError(
            f"This Ray has no deployment{which}" + (f"; it has {listing(known)}." if known else ".")
        )
    name = name or known[0]
    for lease in filter(_answers, _members(name, _LEASE)):  # its coordinator also frees standalone workers
        lease.revoke.remote()
        deadline = time.monotonic() + DRAIN_SECONDS + 15
        while _members(name, _LEASE) and time.monotonic() < deadline:
            time.sleep(0.1)
    for actor in _members(name, COORDINATOR) + _members(name, _LEASE):
        actors.kill(actor)
    actors.stop(_members(name, GATEWAY), DRAIN_SECONDS + 2)
    actors.stop(_members(name, WORKER))
    return name


def _members(name: str, role: str) -> list[Any]:
    found = []
    for entry in actors.named():
        if entry["namespace"] == _NAMESPACE + name and entry["name"].split()[0] == role:
            with contextlib.suppress(ValueError):  # it has just ended
                found.append(ray.get_actor(entry["name"], entry["namespace"]))
    return found


def _answers(lease: Any) -> bool:
    try:
        actors.result(lease.is_revoked.remote(), "a lease", _ANSWER_SECONDS)
    except Error:
        return False
    return True


def _take_lease(name: str) -> Any:
    start = time.monotonic()
    while True:
        with contextlib.suppress(ValueError):  # the name is taken
            return actors.launch_portable(portable.Lease, name=_LEASE, namespace=_NAMESPACE + name)
        patience = _CRASH_SECONDS if any(map(_answers, _members(name, _LEASE))) else _LOST_NODE_SECONDS
        if time.monotonic() - start > patience:
            raise already_running(name)
        time.sleep(_POLL_SECONDS)


def already_running(name: str) -> Error:
    return UnavailableError(
        f"The deployment {name!r} is running already. Remove it with `dinfer stop {name}`, "
        "or give another name to --deployment."
    )
