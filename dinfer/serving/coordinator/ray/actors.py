"""Ray actors, with dinfer's errors and a limit on every wait."""

import contextlib
import logging
import pkgutil
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

import ray
from ray._private.state import state
from ray._private.worker import _connect_or_shutdown_lock, global_worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dinfer.errors import Error, UnavailableError, UsageError, brief
from dinfer.machine import full_disk
from dinfer.runtime.wire.address import is_loopback, join_address, split_address
from dinfer.serving.coordinator.placement.resources import (
    CPU,
    GPU,
    MEMORY,
    Cluster,
    Node,
    Resources,
    in_words,
)
from dinfer.serving.coordinator.ray import portable
from dinfer.serving.coordinator.threads import in_background

logger = logging.getLogger(__name__)

WORKER, GATEWAY, COORDINATOR = "worker", "gateway", "coordinator"

START_SECONDS = 180.0
STOP_SECONDS = 3.0
_TERMINATE_SECONDS = 0.5
_HEAD_SECONDS = 2.5  # time for a lost packet to be sent again
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0005, 0.1
# Ray's cluster launcher and KubeRay give it to their nodes. One that was started by hand has none.
_NODE_GROUP_LABEL = "ray.io/node-group"

_ROLES: Mapping[str, tuple[str, Mapping[str, int]]] = {
    WORKER: ("dinfer_workers.actor:WorkerActor", {}),
    GATEWAY: ("dinfer.serving.coordinator.ray.gateway_actor:GatewayActor", {"max_concurrency": 8}),
    COORDINATOR: ("dinfer.serving.detached:Coordinator", {"max_restarts": -1}),
}

_head_is_away = threading.Lock()  # held while it is, so that one thread logs each change

ray.cloudpickle.register_pickle_by_value(portable)
# Ray prints a traceback for each actor whose class is another dinfer's, though its handle works.
logging.getLogger("ray._private.function_manager").addFilter(
    lambda record: not record.getMessage().startswith("Failed to load actor class")
)


class ActorLost(UnavailableError):
    """It has died, or Ray cannot reach it."""


class HeadAway(UnavailableError):
    """Running actors can still be called, but none can be started or looked up."""


@contextlib.contextmanager
def connected() -> Iterator[None]:
    """Around every use of Ray, which must not wait for long.

    Used while another thread shuts it down, Ray ends the process. Used afterwards, it starts again with none
    of an embedded one's settings.
    """
    with _connect_or_shutdown_lock:
        if not ray.is_initialized():
            raise UnavailableError("Ray has been shut down.")
        yield


@contextlib.contextmanager
def through_head() -> Iterator[None]:
    """Around a use of Ray that needs its head, and would otherwise hold up all others until that is back."""
    check_head()
    with connected():
        yield


def check_head() -> None:
    """A connection tells a lost head from a busy one, as a call would not."""
    with connected():
        address = str(ray.get_runtime_context().gcs_address)
    try:
        socket.create_connection(split_address(address), _HEAD_SECONDS).close()
    except OSError:
        if _head_is_away.acquire(blocking=False):
            logger.warning("Ray's head at %s does not answer. Nothing can start until it is back.", address)
        raise HeadAway(f"Ray's head at {address} does not answer.") from None
    with contextlib.suppress(RuntimeError):  # it has not been away
        _head_is_away.release()
        logger.warning("Ray's head at %s answers again.", address)


@through_head()
def launch(
    role: str, resources: Resources | None, node: str, arguments: Sequence[Any], **options: Any
) -> Any:
    """By itself it asks for no CPU: that is only Ray's bookkeeping, and more workers than cores must start.

    A worker goes to `node` if there is room, and any other actor goes there in any case.
    """
    import_path, usual = _ROLES[role]
    strategy: Any = "SPREAD"
    if role != WORKER:
        strategy = _on(node)
    elif node:
        strategy = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
    custom = dict(resources or {})
    # An actor that asks for nothing at all goes to a random node, unless its affinity is hard.
    token_bytes = None if role != WORKER or custom else 1
    try:
        return (
            _actor_class(import_path)
            .options(
                num_cpus=custom.pop(CPU, 0),
                num_gpus=custom.pop(GPU, None),
                memory=int(custom.pop(MEMORY, 0)) or token_bytes,
                resources=custom,
                scheduling_strategy=strategy,
                **usual,
                **options,
            )
            .remote(*arguments)
        )
    except ValueError as error:
        if not resources:
            raise
        raise UsageError(f"Ray refuses a {role} with {in_words(resources)}: {brief(error, 400)}") from error


@through_head()
def launch_portable(actor_class: type, **options: Any) -> Any:
    """On this node."""
    remote: Any = ray.remote(actor_class)
    return remote.options(
        num_cpus=0, max_restarts=-1, scheduling_strategy=_on(own_node()), **options
    ).remote()


def run_on(
    node: str,
    function: Callable[[Any], Any],
    argument: Any,
    environment: Mapping[str, Any] | None = None,
    seconds: float = START_SECONDS,
) -> Any:
    """In a process that then ends, and so keeps no engine or device."""
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(function)
    with through_head():
        call = task.options(scheduling_strategy=_on(node), runtime_env=dict(environment or {})).remote(
            argument
        )
    return result(call, "a process there", seconds)


def avoiding(nodes: Sequence[str]) -> dict[str, Any]:
    """An actor's options. Nodes that are yet to come are not ruled out, so an autoscaler sees the demand."""
    return {"label_selector": {"ray.io/node-id": f"!in({','.join(nodes)})"}} if nodes else {}


@connected()
def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def has_lost_node() -> bool:
    """Whether this node's raylet has ended, which Ray lets a program outlive."""
    try:
        with connected():
            node: Any = global_worker.node
            address = node.node_ip_address, node.node_manager_port
        socket.create_connection(address, _HEAD_SECONDS).close()
    except (UnavailableError, OSError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False


@connected()
def own_environment() -> Mapping[str, Any]:
    """Actors inherit each key of it that they do not set."""
    return dict(ray.get_runtime_context().runtime_env)


@through_head()
def named() -> list[Any]:
    return list(ray.util.list_named_actors(all_namespaces=True))


@through_head()
def find(name: str, namespace: str) -> Any:
    """None if it has just ended."""
    try:
        return ray.get_actor(name, namespace)
    except ValueError:
        return None


def cluster() -> Cluster:
    """It is asked all the time, so a head may well be lost between a question and its answer."""
    check_head()
    tables: Future[Any] = Future()
    in_background("nodes", lambda: _read_nodes(tables))
    while not wait([tables], _HEAD_SECONDS).done:
        check_head()
    nodes, free, draining = tables.result()
    return Cluster(
        {
            node["NodeID"]: Node(
                node["Resources"],
                free.get(node["NodeID"], {}),
                join_address(node["NodeManagerAddress"], node["NodeManagerPort"]),
                node["NodeID"] in draining,
            )
            for node in nodes
        },
        any(_NODE_GROUP_LABEL in node["Labels"] for node in nodes),
        own=own_node(),
    )


def _read_nodes(tables: Future[Any]) -> None:
    """Only an embedded Ray is locked meanwhile: its head ends with a shutdown, and never comes back."""
    try:
        with connected():
            is_embedded = is_loopback(ray.util.get_node_ip_address())
        with connected() if is_embedded else contextlib.nullcontext():
            nodes = [node for node in state.node_table() if node["Alive"]]
            tables.set_result((nodes, state.available_resources_per_node(), state.get_draining_nodes()))
    except ray.exceptions.RaySystemError:
        tables.set_exception(UnavailableError("Ray has been shut down."))
    except Exception as error:
        tables.set_exception(error)


@connected()
def submit(actor: Any, method: str, *arguments: Any) -> Any:
    """Gives the call, for `result`."""
    return getattr(actor, method).remote(*arguments)


def result(
    call: Any,
    what: str,
    seconds: float = START_SECONDS,
    cancelled: threading.Event | None = None,
    also: Callable[[], None] = lambda: None,
) -> Any:
    """`also` is called while it waits, and may raise."""
    deadline = time.monotonic() + seconds

    def check() -> None:
        also()
        if cancelled is not None and cancelled.is_set():
            raise UnavailableError(f"There is no longer a need for {what}.")
        if time.monotonic() > deadline:
            raise UnavailableError(f"Ray did not start {what} within {seconds:.0f} s. {_full_disk()}".strip())

    try:
        return _wait_for(call, check)
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Could not start {what}: {_reason(error)}") from error


def answer(call: Any, who: str, check: Callable[[], None] = lambda: None, idle: bool = False) -> Any:
    """From a running actor. It waits for as long as that lives, or until `check` raises.

    With `idle`, no quick answer is expected, and so it polls slowly from the start.
    """
    try:
        return _wait_for(call, check, idle)
    except ray.exceptions.RayError as error:
        if cause := _cause(error):
            raise Error(f"{who} failed: {brief(repr(cause), 600)}") from error
        raise ActorLost(f"{who} has died.") from error


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _wait_for(call: Any, check: Callable[[], None], idle: bool = False) -> Any:
    """It polls, so that other threads can use Ray or shut it down meanwhile."""
    start, shortest = time.monotonic(), _LONGEST_POLL_SECONDS if idle else _SHORTEST_POLL_SECONDS
    while True:
        try:
            with connected():
                return ray.get(call, timeout=0)
        except ray.exceptions.RayError as error:
            if isinstance(cause := _cause(error), Error):
                raise cause from None
            if not isinstance(error, ray.exceptions.GetTimeoutError):
                raise
        check()
        time.sleep(min(max((time.monotonic() - start) / 4, shortest), _LONGEST_POLL_SECONDS))


def _reason(error: BaseException) -> str:
    """Where Ray gives a traceback, the cause is at its end."""
    last = str(error).strip().rpartition("\n")[2]
    if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
        return f"its runtime_env failed: {brief(last, 300)}"
    if getattr(error, "actor_init_failed", False):
        return brief(last, 600)
    if isinstance(error, ray.exceptions.ActorDiedError) and "its worker process has died" in str(error):
        # Ray does not know why, and cannot run anything on a node whose disk is full to find out.
        return f"its process died at once. {_full_disk() or 'Its node may be out of disk or memory.'}"
    return brief(_cause(error) or error, 600)


def _full_disk() -> str:
    """Of this node, where Ray's processes die if they cannot write their logs."""
    node = global_worker.node
    return full_disk(node.get_temp_dir_path()) if node else full_disk()


def _cause(error: BaseException | None) -> Any:
    return getattr(error, "cause", None)


def kill(actor: Any) -> None:
    """With the head away, Ray forgets the kill if this process ends first. So the actor is asked too."""
    with contextlib.suppress(UnavailableError):
        with connected():
            ray.kill(actor)
        if not _head_is_away.locked():
            with contextlib.suppress(HeadAway):  # it may have gone since the last look
                check_head()
        if _head_is_away.locked():
            result(submit(actor, "__ray_terminate__"), "an actor", _TERMINATE_SECONDS)


def was_killed(lost: Error) -> bool:
    """On purpose, and not by a crash or with its node. Ray says so only in words."""
    return "`ray.kill`" in str(lost.__cause__)


def stop(actors: Sequence[Any], seconds: float = STOP_SECONDS) -> None:
    """Lets each clean up, then ends it."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(UnavailableError):
        for call in [submit(actor, "stop") for actor in actors]:
            with contextlib.suppress(Error):
                result(call, "an actor", deadline - time.monotonic())
    for actor in actors:
        kill(actor)


def import_classes() -> None:
    """It needs no running Ray, and would otherwise delay the first actors."""
    for role in (WORKER, GATEWAY):
        pkgutil.resolve_name(_ROLES[role][0])


@cache
def _actor_class(import_path: str) -> Any:
    return ray.remote(pkgutil.resolve_name(import_path))
