import sys
from typing import Annotated

import typer

from dinfer.cli import options as flags
from dinfer.cli.lifetime import stopping_on_signals


def serve(
    model: flags.ModelFile,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model. [default: the file's stem]")
    ] = None,
    compute: flags.Compute = None,
    stages: flags.Stages = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Workers for each stage. [default: fill an embedded Ray's cores]"
        ),
    ] = None,
    threads: flags.Threads = None,
    shape: flags.Shapes = None,
    signature: flags.SignatureName = None,
    option: flags.BackendOptions = None,
    no_optimize: flags.NoOptimize = False,
    fp16: flags.Fp16 = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(metavar="PORT", help="0 takes any free port.")] = 8001,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="A Ray to join. [default: RAY_ADDRESS, else local: an embedded one]"
        ),
    ] = None,
    remote: flags.Remote = None,
    token_file: flags.TokenFile = None,
    max_request_size: Annotated[str, typer.Option(metavar="SIZE", help="Refuse larger requests.")] = "1GiB",
    max_queue: Annotated[int, typer.Option(min=1, metavar="N", help="The most requests under way.")] = 1024,
    max_queue_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that their inputs may hold.")
    ] = "2GiB",
    no_fallback: flags.NoFallback = False,
    hang_timeout: flags.HangTimeout = 300,
    metrics_port: Annotated[
        int | None, typer.Option(metavar="PORT", help="Serve Prometheus metrics there.")
    ] = None,
    allow_fault_injection: flags.AllowFaultInjection = False,
    as_json: flags.AsJson = False,
) -> None:
    """Serve a model over gRPC, until Ctrl-C or SIGTERM."""
    with stopping_on_signals():
        import dinfer
        from dinfer.cli import console, views
        from dinfer.planner.explain import explain

        with console.showing_progress():
            server = dinfer.serve(
                model,
                name=name,
                backends=compute,
                stages=stages,
                replicas=replicas,
                threads=threads,
                signature=signature,
                shapes=flags.parse_shapes(shape),
                options=flags.parse_options(option),
                optimize=not no_optimize,
                fp16=fp16,
                host=host,
                grpc_port=grpc_port,
                ray=ray,
                remote=remote or (),
                token_file=token_file,
                max_request_bytes=flags.parse_size(max_request_size),
                max_queue=max_queue,
                max_queue_bytes=flags.parse_size(max_queue_size),
                fallback=not no_fallback,
                hang_timeout=hang_timeout,
                metrics_port=metrics_port,
                allow_fault_injection=allow_fault_injection,
            )
        with server:
            if as_json:
                console.print_json({"address": server.address, "models": list(server.plans)}, one_line=True)
            else:
                for plan in server.plans.values():
                    views.print_plan(explain(plan))
                    console.print_line()
                console.print_line(f"Serving {', '.join(server.plans)} on {server.address}")
            sys.stdout = sys.stderr  # Ray prints its notices of dead workers to stdout
            server.wait()
