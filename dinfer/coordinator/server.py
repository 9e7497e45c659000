"""`dinfer.serve`: from a model's file to a gateway that answers."""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from dinfer.coordinator.backends import open_remotes
from dinfer.coordinator.deployment import Deployment
from dinfer.coordinator.install import install
from dinfer.coordinator.launchers import RayLauncher
from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.ray_session import ray_session
from dinfer.dialects.files import pick_signature
from dinfer.errors import UnavailableError, UsageError
from dinfer.gateway.metadata import check_servable
from dinfer.gateway.settings import GatewaySettings
from dinfer.gateway.table import RoutingTable
from dinfer.graph import Graph
from dinfer.network import ModelSource, default_name, label_of, read_graphs
from dinfer.passes import Optimization
from dinfer.planner import Plan
from dinfer.planner.place import Sizing, available_cores, check_counts, size_for_one_machine
from dinfer.planner.planning import check_shapes
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.settings import DEFAULT_HANG_SECONDS, DRAIN_SECONDS, WorkerSettings
from dinfer.runtime.signature import Signature
from dinfer.wire.address import check_port_is_free, is_loopback
from dinfer.wire.rpc import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)


class Server:
    """What `dinfer.serve` returns. It serves until it is closed, or the program ends."""

    def __init__(
        self,
        addresses: tuple[str, str | None],
        plans: Mapping[str, Plan],
        is_alive: Callable[[], bool],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.address = addresses[0]
        """The gateway's HOST:PORT."""
        self.metrics_address = addresses[1]
        self.plans = plans
        """The plan of each model, by the name that it is served under."""
        self._is_alive = is_alive
        self._closed = threading.Event()
        cleanup.callback(self._closed.set)
        self._close = cleanup.close
        atexit.register(self._close)

    def wait(self) -> None:
        """Blocks until the server is closed. Raises an Error if it loses its gateway, and so its port."""
        while not self._closed.wait(0.5):
            if not self._is_alive() and not self._closed.is_set():
                raise UnavailableError(f"The gateway at {self.address} has died, or its Ray has.")

    def close(self) -> None:
        """Lets requests under way finish, then stops the workers, and Ray too if dinfer started it."""
        atexit.unregister(self._close)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    model: ModelSource,
    *,
    name: str | None = None,
    backends: str | Sequence[str] | None = None,
    stages: int | None = None,
    replicas: int | None = None,
    threads: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    optimize: bool = True,
    fp16: bool = False,
    fallback: bool = True,
    host: str = "127.0.0.1",
    grpc_port: int = 0,
    ray: str | None = None,
    remote: str | Sequence[str] = (),
    token_file: str | os.PathLike[str] | None = None,
    max_request_bytes: int = 1 << 30,
    max_queue: int = 1024,
    max_queue_bytes: int = 2 << 30,
    hang_timeout: float = DEFAULT_HANG_SECONDS,
    metrics_port: int | None = None,
    allow_fault_injection: bool = False,
) -> Server:
    """Serves a model from Ray workers, and returns once it is ready.

    The arguments that are not listed here are as for `dinfer.load`.

    Args:
        name: What clients call the model. The default is the file's stem, or the Network's name.
        replicas: Workers for each stage. By default they fill an embedded Ray's cores, and elsewhere it is 1.
        threads: For each worker's engine. By default an embedded Ray's cores are divided among them.
        signature: Serve only this one. By default each after the first is the model `NAME.SIGNATURE`.
        grpc_port: The default is any free port; see `Server.address`.
        ray: A Ray's address, or "local" for an embedded one. The default is the Ray that is running in this
            process, else RAY_ADDRESS, else "local".
        remote: The addresses of `dinfer worker` processes. Their backends run only there.
        token_file: Holds the token that the workers demand, in place of DINFER_TOKEN.
        max_request_bytes: A request whose tensors are larger is refused.
        max_queue, max_queue_bytes: The most requests under way, and the most that their inputs may hold.
        hang_timeout: A worker on which one run lasts this many seconds is replaced.
        metrics_port: Serve Prometheus metrics there; see `Server.metrics_address`.
        allow_fault_injection: Take rules from `dinfer.testing.RemoteFaults`. Only for tests.
    """
    check_counts(stages=stages, replicas=replicas, threads=threads, max_request_bytes=max_request_bytes)
    check_counts(max_queue=max_queue, max_queue_bytes=max_queue_bytes)
    worker_settings = WorkerSettings(None, hang_timeout, allow_fault_injection)
    settings = GatewaySettings(
        host, grpc_port, metrics_port, max_request_bytes, max_queue, max_queue_bytes, allow_fault_injection
    )
    if max_request_bytes > MAX_MESSAGE_BYTES:
        raise UsageError(
            f"The limit on a request can be at most {MAX_MESSAGE_BYTES} bytes, as protobuf allows."
        )
    optimization = Optimization(optimize, fp16)
    for port in (grpc_port, metrics_port or 0):
        check_port_is_free(host, port)
    if not is_loopback(host):
        logger.warning("Anyone who can reach %s can send requests: the gateway asks for no token.", host)
    logger.info("Reading %s", label_of(model))
    graphs = _graphs_by_model(model, name or default_name(model), signature)
    first = next(iter(graphs.values()))
    check_shapes(first, shapes or {})

    with contextlib.ExitStack() as cleanup:
        token_path = None if token_file is None else Path(token_file)
        remotes = cleanup.enter_context(open_remotes(remote, token_path))
        remotes.check_all_used(backends)
        remotes.choose(first, backends, options)
        embedded = cleanup.enter_context(ray_session(ray))
        from dinfer.coordinator import actors  # left until now, Ray is imported while an embedded one starts

        pool = cleanup.enter_context(contextlib.closing(WorkerPool(remotes, RayLauncher(worker_settings))))
        repairs = cleanup.enter_context(contextlib.ExitStack())  # they go on while the gateway drains
        gateway = actors.launch(actors.GATEWAY, on_this_node=True)
        cleanup.callback(actors.stop, [gateway], DRAIN_SECONDS + 2)
        listening = gateway.start.remote(settings, remotes.token)

        def publish(table: RoutingTable) -> None:
            actors.result(listening, "the gateway")
            actors.result(gateway.publish.remote(table), "the gateway")

        def size(plan: Plan) -> Sizing:
            check_servable(Signature(plan.graph))
            if not embedded:
                return Sizing(replicas or 1, threads or 1)
            on_ray = sum(stage.backend not in remotes.workers for stage in plan.stages)
            return size_for_one_machine(on_ray, available_cores(), replicas, threads)

        deployment = repairs.enter_context(contextlib.closing(Deployment(pool, publish)))
        plans = {}
        for model_name, graph in graphs.items():
            typical = shapes if graph is first else None
            load = LoadSettings(backends, options, stages, threads, replicas, typical, optimization, fallback)
            plans[model_name] = install(deployment, graph, model_name, "1", load, size).plan
        deployment.trim(0)
        addresses = actors.result(listening, "the gateway")
        return Server(addresses, plans, lambda: actors.is_alive(gateway), cleanup.pop_all())


def _graphs_by_model(source: ModelSource, name: str, signature: str | None) -> dict[str, Graph]:
    graphs = read_graphs(source)
    models = {name: pick_signature(graphs, signature, label_of(source))}
    if signature is None:
        models.update((f"{name}.{key}", graph) for key, graph in list(graphs.items())[1:])
    return models
