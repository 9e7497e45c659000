"""Ray actors, with dinfer's errors and a limit on every wait."""

import contextlib
import pkgutil
from collections.abc import Sequence
from functools import cache
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dinfer.errors import Error, UnavailableError, brief

WORKER = "dinfer_workers.actor:WorkerActor"
GATEWAY = "dinfer.gateway.server:Gateway"

START_SECONDS = 180.0
_STOP_SECONDS = 3.0


def launch(import_path: str, on_this_node: bool = False) -> Any:
    """It asks for no CPU: that is only Ray's bookkeeping, and more workers than cores must start.

    The gateway, which is the one on this node, takes new routes while other calls wait.
    """
    if not ray.is_initialized():  # or Ray would start by itself, with none of an embedded one's settings
        raise UnavailableError("Ray has been shut down.")
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return (
        _actor_class(import_path)
        .options(
            num_cpus=0,
            max_concurrency=8 if on_this_node else 1,
            scheduling_strategy=here if on_this_node else "SPREAD",
        )
        .remote()
    )


def result(call: Any, what: str) -> Any:
    try:
        return ray.get(call, timeout=START_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise UnavailableError(f"Ray did not start {what} within {START_SECONDS:.0f} s.") from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, Error):
            raise cause from None
        raise UnavailableError(f"Could not start {what}: {brief(cause or error, 600)}") from error


def call(actor: Any, method: str, arguments: Sequence[Any], who: str) -> Any:
    """For a running actor. It waits for as long as that lives."""
    if not ray.is_initialized():
        raise UnavailableError("Ray has been shut down.")
    try:
        return ray.get(getattr(actor, method).remote(*arguments))
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, Error):
            raise cause from None
        raise UnavailableError(
            f"{who} failed: {brief(repr(cause), 600)}" if cause else f"{who} has died."
        ) from error


def is_alive(actor: Any) -> bool:
    try:
        return ray.is_initialized() and bool(ray.get(actor.__ray_ready__.remote(), timeout=_STOP_SECONDS))
    except ray.exceptions.GetTimeoutError:
        return True  # only busy
    except ray.exceptions.RayError:
        return False


def kill(actor: Any) -> None:
    if ray.is_initialized():
        ray.kill(actor)


def stop(actors: Sequence[Any], seconds: float = _STOP_SECONDS) -> None:
    """Lets each clean up, then ends it."""
    if not actors or not ray.is_initialized():
        return
    with contextlib.suppress(ray.exceptions.RayError):
        ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=seconds)
        for actor in actors:
            ray.kill(actor)


@cache
def _actor_class(import_path: str) -> Any:
    return ray.remote(pkgutil.resolve_name(import_path))
