from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli.flags import planning
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.cli.lifetime import stopping_on_signals
from dinfer.cli.logs import LogFormat, ServerLog
from dinfer.options.declaring import Section, declared
from dinfer.options.server import ServeOptions

if TYPE_CHECKING:
    from dinfer.serving.detached import Summary

_MOST_PLANS_SHOWN = 3
_GRPC_PORT, _HTTP_PORT, _METRICS_PORT = 8001, 8000, 8002
_FLAGS = OptionFlags(
    *declared(ServeOptions),
    grpc_port={"default": _GRPC_PORT},
    http_port={"default": None, "help": "The port for REST.", "unset": _HTTP_PORT},
    metrics_port={"help": "The port for Prometheus.", "unset": _METRICS_PORT},
)


@_FLAGS.add_to(
    **planning.SAMPLE_SECTIONS,
    **dict.fromkeys(("tls_cert", "tls_key", "tls_ca"), Section.SECURITY),
    detach=Section.CLUSTER,
    log_format=Section.MONITORING,
)
def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_FOLDER",
            help="An .onnx or .tflite file, hf://OWNER/REPO/FILE, or a folder of models such as Triton's. "
            "With --generate, also an export's folder or hf://OWNER/REPO.",
            show_default=False,
        ),
    ],
    sample: planning.Samples = None,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it running on the cluster, until `dinfer stop`.")
    ] = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    log_format: Annotated[LogFormat, typer.Option(help="json writes one object a line.")] = LogFormat.text,
    as_json: flags.AsJson = False,
    **given: Any,
) -> None:
    """Serve models over gRPC and REST, until Ctrl-C or SIGTERM."""
    with stopping_on_signals(), ServerLog(log_format) as log:
        import dinfer

        with log.starting():
            options = _FLAGS.read(given)
            has_tls = tls_cert or tls_key or tls_ca
            options = replace(
                options,
                samples=planning.read_samples(model, options, sample, scale, mean, std),
                http_port=_port(options.http_port, _HTTP_PORT, options.grpc_port),
                metrics_port=_port(options.metrics_port, _METRICS_PORT, options.grpc_port),
                tls=dinfer.Tls(cert=tls_cert, key=tls_key, ca=tls_ca) if has_tls else None,
            )
            left = None
            if detach:
                from dinfer.serving.detached import serve_detached

                left = serve_detached(model, vars(options), _MOST_PLANS_SHOWN)
            server = None if left else dinfer.serve(model, **vars(options))
        if server is not None:
            with server:
                from dinfer.serving.detached import Summary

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
