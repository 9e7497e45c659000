"""`dinfer.serve`: checks its arguments, and starts a server with them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinfer.compiler.network import ModelSource
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.settings import DEFAULT_TUNE_SECONDS, Constraints, Tuning, check_counts
from dinfer.errors import UsageError
from dinfer.runtime.load_settings import LoadSettings, replica_range
from dinfer.runtime.settings import DEFAULT_HANG_SECONDS, WorkerSettings
from dinfer.runtime.wire import tls as wire_tls
from dinfer.runtime.wire.address import is_loopback, is_wildcard
from dinfer.runtime.wire.tls import File, Tls
from dinfer.runtime.wire.tokens import CONTROL_VARIABLE, configured_token, standalone_token
from dinfer.serving.coordinator.placement.resources import gateway_resources
from dinfer.serving.coordinator.ray.session import EMBEDDED, ray_address
from dinfer.serving.coordinator.server import Server, start_server
from dinfer.serving.coordinator.settings import ServerSettings
from dinfer.serving.gateway.access import Access
from dinfer.serving.gateway.catalogue import Policy
from dinfer.serving.gateway.settings import GatewaySettings


def serve(
    model: ModelSource,
    *,
    name: str | None = None,
    backends: str | Sequence[str] | None = None,
    stages: int | None = None,
    replicas: int | tuple[int, int] | None = None,
    threads: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    optimize: bool = True,
    fp16: bool = False,
    fallback: bool = True,
    pins: Mapping[str, str] | None = None,
    keep_slivers: bool = False,
    max_partitions: int | None = None,
    goal: str | None = None,
    tune_seconds: float = DEFAULT_TUNE_SECONDS,
    samples: Sequence[Mapping[str, Any]] = (),
    tolerance: float | None = None,
    plan: File = None,
    worker_memory: int | None = None,
    resources: Mapping[str, float] | None = None,
    max_batch: int | None = None,
    batch_delay: float = 0.0,
    sequence_timeout: float = 60.0,
    max_sequences: int = 1024,
    watch: bool = False,
    host: str = "127.0.0.1",
    grpc_port: int = 0,
    http_port: int | None = 0,
    metrics_port: int | None = None,
    ray: str | None = None,
    deployment: str | None = None,
    gateways: int = 1,
    remote: str | Sequence[str] = (),
    token_file: File = None,
    control_token_file: File = None,
    insecure: bool = False,
    tls: Tls | None = None,
    worker_tls: File = None,
    max_request_bytes: int = 1 << 30,
    max_queue: int = 1024,
    max_queue_bytes: int = 2 << 30,
    hang_timeout: float = DEFAULT_HANG_SECONDS,
    log_requests: bool = False,
    allow_model_control: bool = False,
    allow_client_shm: bool = False,
    allow_fault_injection: bool = False,
) -> Server:
    """Serves a model, or a folder of them, from Ray workers. It returns once they are ready.

    The arguments that are not listed here are as for `dinfer.load`. A model's own files override them.

    Args:
        name: What clients call the model. The default is the file's stem, or the Network's name.
        replicas: Workers for each stage. By default they fill an embedded Ray's cores, and elsewhere it is 1.
            A pair is the least and the most, between which each stage scales with its load.
        threads: For each worker's engine. By default an embedded Ray's cores are divided among them.
        signature: Serve only this one. By default each after the first is the model `NAME.SIGNATURE`.
        worker_memory: Cut the model so that no worker needs more bytes. The default is what workers report.
        resources: What each worker of a backend asks Ray for, as in `{"mock.npu": 1}`, or each gateway.
        max_batch: Join waiting requests into batches of up to this many rows.
        batch_delay: The seconds that a request may wait for others, even while a worker is idle.
        sequence_timeout, max_sequences: When an idle sequence ends, and how many a model may have.
        watch: Follow the files as they change.
        grpc_port, http_port, metrics_port: 0 is any free port, and None is no port. See `Server.address`.
        ray: A Ray's address, or "local" for an embedded one. The default is the Ray that is running in this
            process, else RAY_ADDRESS, else "local".
        deployment: A name, under which the workers and gateways go on if this process crashes, and are
            adopted by the next. On a cluster that dinfer joins itself, the default is the model's name.
        gateways: How many to run, each on its own node of a cluster.
        remote: The addresses of `dinfer worker` processes. Their backends run only there. They get the
            control token, which must differ from the token, and is needed beyond loopback.
        token_file, control_token_file: In place of DINFER_TOKEN and DINFER_CONTROL_TOKEN.
        insecure: Listen beyond loopback with no token.
        tls: For the public ports.
        worker_tls: A folder with tls.crt, tls.key and ca.crt, for mutual TLS between workers.
        max_request_bytes: A request whose tensors are larger is refused.
        max_queue, max_queue_bytes: The most requests under way, and the most that their inputs may hold.
        hang_timeout: A worker on which one run lasts this many seconds is replaced.
        log_requests: Log every request, and not only those that fail.
        allow_model_control: Let clients load and unload the folder's models.
        allow_client_shm: Let clients on this machine pass tensors in shared memory.
        allow_fault_injection: Take rules from `dinfer.testing.RemoteFaults`. Only for tests.
    """
    gateway_needs, resources = gateway_resources(resources)
    load = LoadSettings(
        backends=backends,
        options=options,
        stages=stages,
        threads=threads,
        **replica_range(replicas),
        resources=resources,
        shapes=shapes,
        optimization=Optimization(optimize, fp16),
        fallback=fallback,
        constraints=Constraints(
            pins=pins or {},
            keep_slivers=keep_slivers,
            max_partitions=max_partitions,
            worker_memory=worker_memory,
        ),
        tuning=Tuning(goal=goal, seconds=tune_seconds, samples=samples, tolerance=tolerance),
    )
    policy = Policy(
        max_batch=max_batch,
        batch_delay=batch_delay,
        sequence_timeout=sequence_timeout,
        max_sequences=max_sequences,
    )
    check_counts(max_batch=max_batch, gateways=gateways)
    access = Access(_token(token_file), _token(control_token_file, CONTROL_VARIABLE))
    workers = WorkerSettings(None, hang_timeout, allow_fault_injection, wire_tls.worker_tls(worker_tls))
    target = ray_address(ray)
    settings = GatewaySettings(
        host=host,
        grpc_port=grpc_port,
        http_port=http_port,
        metrics_port=metrics_port,
        max_request_bytes=max_request_bytes,
        max_queue=max_queue,
        max_queue_bytes=max_queue_bytes,
        allow_fault_injection=allow_fault_injection,
        allow_model_control=allow_model_control,
        allow_client_shm=allow_client_shm,
        log_requests=log_requests,
        access=access,
        tls=tls,
        worker_tls=workers.tls,
        shares_cores=target == EMBEDDED and not remote,
    )
    settings.check_can_listen(insecure)
    remote_token = None
    if remote:
        remote_token = standalone_token(
            access.control_token, access.token, host, "a server with --remote", "--control-token-file"
        )
    joins = target not in (None, EMBEDDED)
    if gateways > 1 and (target == EMBEDDED or not (is_wildcard(host) or is_loopback(host))):
        raise UsageError(
            "Each gateway has a node of its own, so several need --ray ADDRESS and --host 0.0.0.0."
        )
    if deployment is not None and target == EMBEDDED:
        raise UsageError("An embedded Ray ends with its server, so a named deployment needs --ray ADDRESS.")
    if not joins and deployment is None and not gateway_needs:  # or they may be its own, or another node's
        settings.check_ports_are_free()
    return start_server(
        model,
        ServerSettings(
            name=name,
            signature=signature,
            plan=plan,
            load=load,
            policy=policy,
            watch=watch,
            gateway=settings,
            gateways=gateways,
            gateway_needs=gateway_needs,
            workers=workers,
            remote=remote,
            remote_token=remote_token,
            ray=ray,
            deployment=deployment,
        ),
    )


def _token(file: File, *variable: str) -> str | None:
    return configured_token(None if file is None else Path(file), *variable)
