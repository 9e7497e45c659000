"""`dinfer.serve`: from a model's file to a gateway that answers."""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from dinfer.coordinator.backends import open_backends
from dinfer.coordinator.ray_session import ray_session
from dinfer.dialects.files import pick_signature
from dinfer.errors import UnavailableError, UsageError
from dinfer.gateway.metadata import check_servable
from dinfer.graph import Graph
from dinfer.network import ModelSource, default_name, label_of, read_graphs
from dinfer.passes import Optimization
from dinfer.planner import Plan, make_plan
from dinfer.planner.place import Sizing, available_cores, check_counts, size_for_one_machine
from dinfer.planner.planning import check_shapes
from dinfer.runtime.signature import Signature
from dinfer.wire.address import check_port_is_free, is_loopback
from dinfer.wire.rpc import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)


class Server:
    """What `dinfer.serve` returns. It serves until it is closed, or the program ends."""

    def __init__(
        self,
        address: str,
        plans: Mapping[str, Plan],
        is_alive: Callable[[], bool],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.address = address
        """The gateway's HOST:PORT."""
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
    host: str = "127.0.0.1",
    grpc_port: int = 0,
    ray: str | None = None,
    remote: str | Sequence[str] = (),
    token_file: str | os.PathLike[str] | None = None,
    max_request_bytes: int = 1 << 30,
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
    """
    check_counts(stages=stages, replicas=replicas, threads=threads, max_request_bytes=max_request_bytes)
    if max_request_bytes > MAX_MESSAGE_BYTES:
        raise UsageError(
            f"The limit on a request can be at most {MAX_MESSAGE_BYTES} bytes, as protobuf allows."
        )
    optimization = Optimization(optimize, fp16)
    check_port_is_free(host, grpc_port)
    if not is_loopback(host):
        logger.warning("Anyone who can reach %s can send requests: the gateway asks for no token.", host)
    logger.info("Reading %s", label_of(model))
    graphs = _graphs_by_model(model, name or default_name(model), signature)
    first = next(iter(graphs.values()))
    check_shapes(first, shapes or {})

    with contextlib.ExitStack() as cleanup:
        token_path = None if token_file is None else Path(token_file)
        found = cleanup.enter_context(open_backends(first, backends, options, remote, token_path))
        embedded = cleanup.enter_context(ray_session(ray))
        # These import Ray. Left until now, that second is spent while an embedded one starts.
        from dinfer.coordinator import actors
        from dinfer.coordinator.deploy import deploy
        from dinfer.coordinator.pool import WorkerPool

        pool = cleanup.enter_context(contextlib.closing(WorkerPool(found)))
        gateway = actors.launch(actors.GATEWAY, on_this_node=True)
        cleanup.callback(actors.stop, [gateway])
        listening = gateway.start.remote(host, grpc_port, found.token, max_request_bytes)

        plans = {}
        for model_name, graph in graphs.items():
            logger.info("Planning %s", model_name)
            typical = shapes if graph is first else None
            plans[model_name] = make_plan(
                graph, found.choices.values(), pool.any_worker, stages, typical, optimization
            )
            check_servable(Signature(plans[model_name].graph))
        on_ray = max(
            sum(stage.backend not in found.standalone for stage in plan.stages) for plan in plans.values()
        )
        sizing = (
            size_for_one_machine(on_ray, available_cores(), replicas, threads)
            if embedded
            else Sizing(replicas or 1, threads or 1)
        )
        address = actors.result(listening, "the gateway")
        actors.result(
            gateway.publish.remote(deploy(plans, pool, sizing.replicas, sizing.threads)), "the gateway"
        )
        return Server(address, plans, lambda: actors.is_alive(gateway), cleanup.pop_all())


def _graphs_by_model(source: ModelSource, name: str, signature: str | None) -> dict[str, Graph]:
    graphs = read_graphs(source)
    models = {name: pick_signature(graphs, signature, label_of(source))}
    if signature is None:
        models.update((f"{name}.{key}", graph) for key, graph in list(graphs.items())[1:])
    return models
