"""Ray actors, with dinfer's errors and a limit on every wait."""

import contextlib
import pkgutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import cache
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray._private.worker import _connect_or_shutdown_lock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dinfer.coordinator.resources import CPU, GPU, MEMORY, Cluster, Node, Resources, in_words
from dinfer.errors import Error, UnavailableError, UsageError, brief

WORKER = "dinfer_workers.actor:WorkerActor"
GATEWAY = "dinfer.gateway.server:Gateway"

START_SECONDS = 180.0
_STOP_SECONDS = 3.0
_POLL_SECONDS = 0.1
# Ray's cluster launcher and KubeRay give it to their nodes. One that was started by hand has none.
_NODE_GROUP_LABEL = "ray.io/node-group"


def launch(
    import_path: str, on_this_node: bool = False, resources: Resources | None = None, node: str = ""
) -> Any:
    """By itself it asks for no CPU: that is only Ray's bookkeeping, and more workers than cores must start.

    It goes to `node` if there is room. The gateway, which is the one on this node, takes new routes while
    other calls wait.
    """
    _check_running()
    strategy: Any = "SPREAD"
    if on_this_node:
        strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    elif node:
        strategy = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
    custom = dict(resources or {})
    # An actor that asks for nothing at all goes to a random node, unless its affinity is hard.
    token_bytes = None if on_this_node or custom else 1
    try:
        return (
            _actor_class(import_path)
            .options(
                num_cpus=custom.pop(CPU, 0),
                num_gpus=custom.pop(GPU, None),
                memory=int(custom.pop(MEMORY, 0)) or token_bytes,
                resources=custom,
                max_concurrency=8 if on_this_node else 1,
                scheduling_strategy=strategy,
            )
            .remote()
        )
    except ValueError as error:
        if not resources:
            raise
        raise UsageError(f"Ray refuses a worker with {in_words(resources)}: {brief(error, 400)}") from error


def cluster() -> Cluster:
    _check_running()
    nodes, free = [node for node in ray.nodes() if node["Alive"]], available_resources_per_node()
    return Cluster(
        {node["NodeID"]: Node(node["Resources"], free.get(node["NodeID"], {})) for node in nodes},
        any(_NODE_GROUP_LABEL in node["Labels"] for node in nodes),
    )


def result(
    call: Any, what: str, seconds: float = START_SECONDS, cancelled: threading.Event | None = None
) -> Any:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if cancelled is not None and cancelled.is_set():
            raise UnavailableError(f"There is no longer a need for {what}.")
        if time.monotonic() > deadline:
            raise UnavailableError(f"Ray did not start {what} within {seconds:.0f} s.")

    try:
        return _wait_for(lambda: call, check)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Could not start {what}: {brief(_cause(error) or error, 600)}") from error


def call(actor: Any, method: str, arguments: Sequence[Any], who: str) -> Any:
    """For a running actor. It waits for as long as that lives."""
    try:
        return _wait_for(lambda: getattr(actor, method).remote(*arguments), lambda: None)
    except ray.exceptions.RayError as error:
        outcome = f"failed: {brief(repr(cause), 600)}" if (cause := _cause(error)) else "has died."
        raise UnavailableError(f"{who} {outcome}") from error


def _wait_for(submit: Callable[[], Any], check: Callable[[], None]) -> Any:
    """Not with `ray.get`: Ray ends the process if it is shut down while another thread is in there."""
    with _connect_or_shutdown_lock:
        _check_running()
        future = submit().future()
    while not wait([future], _POLL_SECONDS).done:
        check()
        _check_running()
    if isinstance(cause := _cause(future.exception()), Error):
        raise cause from None
    return future.result()


def _cause(error: BaseException | None) -> Any:
    return getattr(error, "cause", None)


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


def _check_running() -> None:
    if not ray.is_initialized():  # or Ray would start by itself, with none of an embedded one's settings
        raise UnavailableError("Ray has been shut down.")


@cache
def _actor_class(import_path: str) -> Any:
    return ray.remote(pkgutil.resolve_name(import_path))
