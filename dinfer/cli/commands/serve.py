from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli.flags import planning
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.lifetime import stopping_on_signals
from dinfer.cli.logs import LogFormat, ServerLog
from dinfer.formatting import parse_size

if TYPE_CHECKING:
    from dinfer.serving.detached import Summary

_MOST_PLANS_SHOWN = 3


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_FOLDER",
            help="An .onnx or .tflite file, hf://OWNER/REPO/FILE, or a folder of models such as Triton's.",
            show_default=False,
        ),
    ],
    name: Annotated[
        str | None, typer.Option(help="What clients call the model. [default: the file's stem]")
    ] = None,
    compute: flags.Compute = None,
    stages: flags.Stages = None,
    replicas: planning.Replicas = None,
    threads: flags.Threads = None,
    shape: flags.Shapes = None,
    signature: flags.SignatureName = None,
    option: flags.BackendOptions = None,
    no_optimize: flags.NoOptimize = False,
    fp16: flags.Fp16 = False,
    pin: planning.Pins = None,
    keep_slivers: planning.KeepSlivers = False,
    max_partitions: planning.MaxPartitions = None,
    goal: planning.Goal = None,
    tune_seconds: planning.TuneSeconds = 20,
    sample: planning.Samples = None,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    tolerance: planning.Tolerance = None,
    worker_memory: planning.WorkerMemory = None,
    plan_file: planning.PlanFile = None,
    resource: planning.Resources = None,
    max_batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Join waiting requests, up to this many rows. [default: off, or as -c auto finds best]",
        ),
    ] = None,
    batch_delay: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long a request may wait for others.")
    ] = 0,
    sequence_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="An idle sequence ends then.")
    ] = 60,
    max_sequences: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most that a model may have.")
    ] = 1024,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the files as they change.")] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(metavar="PORT", help="0 takes any free port.")] = 8001,
    http_port: Annotated[int | None, typer.Option(metavar="PORT", help="For REST. [default: 8000]")] = None,
    metrics_port: Annotated[
        int | None, typer.Option(metavar="PORT", help="For Prometheus. [default: 8002]")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="A Ray to join. [default: RAY_ADDRESS, else local: an embedded one]"
        ),
    ] = None,
    deployment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its name on a cluster. [default: the model's]")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it running on the cluster, until `dinfer stop`.")
    ] = False,
    gateways: Annotated[int, typer.Option(min=1, metavar="N", help="Each has its own node.")] = 1,
    remote: flags.Remote = None,
    token_file: flags.TokenFile = None,
    control_token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Holds the control token, in place of DINFER_CONTROL_TOKEN."),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback with no token.")
    ] = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    worker_tls: flags.WorkerTls = None,
    max_request_size: Annotated[str, typer.Option(metavar="SIZE", help="Refuse larger requests.")] = "1GiB",
    max_queue: Annotated[int, typer.Option(min=1, metavar="N", help="The most requests under way.")] = 1024,
    max_queue_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that their inputs may hold.")
    ] = "2GiB",
    no_fallback: flags.NoFallback = False,
    hang_timeout: flags.HangTimeout = 300,
    log_format: Annotated[LogFormat, typer.Option(help="json writes one object a line.")] = LogFormat.text,
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Log every request, and not only those that fail.")
    ] = False,
    allow_model_control: Annotated[
        bool, typer.Option("--allow-model-control", help="Let clients load and unload the folder's models.")
    ] = False,
    allow_client_shm: Annotated[
        bool, typer.Option("--allow-client-shm", help="Let clients pass tensors in shared memory.")
    ] = False,
    allow_fault_injection: flags.AllowFaultInjection = False,
    as_json: flags.AsJson = False,
) -> None:
    """Serve models over gRPC and REST, until Ctrl-C or SIGTERM."""
    with stopping_on_signals(), ServerLog(log_format) as log:
        import dinfer
        from dinfer.serving.detached import Summary, serve_detached

        with log.starting():
            arguments: dict[str, Any] = dict(  # noqa: C408
                name=name,
                backends=compute,
                stages=stages,
                replicas=planning.parse_replicas(replicas),
                threads=threads,
                signature=signature,
                shapes=flags.parse_shapes(shape),
                options=flags.parse_options(option),
                optimize=not no_optimize,
                fp16=fp16,
                pins=planning.parse_pins(pin),
                keep_slivers=keep_slivers,
                max_partitions=max_partitions,
                goal=goal,
                tune_seconds=tune_seconds,
                samples=planning.read_samples(model, signature, sample, shape, scale, mean, std),
                tolerance=tolerance,
                plan=plan_file,
                worker_memory=None if worker_memory is None else parse_size(worker_memory),
                resources=planning.parse_resources(resource),
                host=host,
                grpc_port=grpc_port,
                ray=ray,
                deployment=deployment,
                gateways=gateways,
                remote=remote or (),
                token_file=token_file,
                max_request_bytes=parse_size(max_request_size),
                max_queue=max_queue,
                max_queue_bytes=parse_size(max_queue_size),
                fallback=not no_fallback,
                hang_timeout=hang_timeout,
                http_port=_port(http_port, 8000, grpc_port),
                metrics_port=_port(metrics_port, 8002, grpc_port),
                max_batch=max_batch,
                batch_delay=batch_delay,
                sequence_timeout=sequence_timeout,
                max_sequences=max_sequences,
                watch=watch,
                control_token_file=control_token_file,
                insecure=insecure,
                tls=dinfer.Tls(cert=tls_cert, key=tls_key, ca=tls_ca)
                if tls_cert or tls_key or tls_ca
                else None,
                worker_tls=worker_tls,
                log_requests=log_requests,
                allow_model_control=allow_model_control,
                allow_client_shm=allow_client_shm,
                allow_fault_injection=allow_fault_injection,
            )
            left = serve_detached(model, arguments, _MOST_PLANS_SHOWN) if detach else None
            server = None if left else dinfer.serve(model, **arguments)
        if server is not None:
            with server:
                with log.announcing():
                    _announce(Summary.of(server, _MOST_PLANS_SHOWN), as_json or log.is_json)
                server.wait()
        elif left is not None:
            with log.announcing():
                _announce(left, as_json or log.is_json)


def _port(given: int | None, usual: int, grpc_port: int) -> int:
    """One that nobody asked for gives way, so that a second server needs only another gRPC port."""
    from dinfer.runtime.wire.address import UsualPort

    return given or 0 if given is not None or grpc_port in (0, usual) else UsualPort(usual)


def _announce(server: "Summary", as_json: bool) -> None:
    from dinfer.cli import console
    from dinfer.cli.views import plans as views
    from dinfer.cli.views.findings import print_findings
    from dinfer.errors import listing

    plans = server.plans
    if as_json:
        facts = {key: value for key, value in server._asdict().items() if key != "plans"}
        console.print_json({**facts, "models": list(plans)}, one_line=True)
        return
    for explained in filter(None, plans.values()):
        views.print_plan(explained)
        print_findings(explained)
        console.print_line()
    names = (
        ", ".join(plans) if 0 < len(plans) <= _MOST_PLANS_SHOWN else f"{len(plans)} models ({listing(plans)})"
    )
    console.print_line(f"Serving {names} on {', '.join(server.gateways)}")
    console.print_line(
        f"REST and the status page are on {server.http_address}, and metrics on {server.metrics_address}"
    )
    if server.deployment:
        console.print_line(f"`dinfer stop {server.deployment}` removes it from the cluster")
