import contextlib
import pkgutil
from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.lifetime import stopping_on_signals, wait_for_ever
from dinfer.errors import UsageError


def worker(
    compute: Annotated[
        str, typer.Option("-c", "--compute", metavar="BACKEND", help="The backend to host, or NAME=BACKEND.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = "127.0.0.1:8100",
    threads: flags.Threads = None,
    option: flags.BackendOptions = None,
    token_file: flags.WorkerTokenFile = None,
    worker_tls: flags.WorkerTls = None,
    hang_timeout: flags.HangTimeout = 300,
    allow_fault_injection: flags.AllowFaultInjection = False,
    as_json: flags.AsJson = False,
) -> None:
    """Host one backend with no Ray, for others to use with --remote."""
    with stopping_on_signals():
        from dinfer.backend.registry import parse_choices
        from dinfer.cli import console
        from dinfer.compiler.planner.estimates.machine import available_cores
        from dinfer.runtime.settings import DRAIN_SECONDS, WorkerSettings
        from dinfer.runtime.wire.address import split_address
        from dinfer.runtime.wire.tls import worker_tls as read_tls
        from dinfer.runtime.wire.tokens import configured_token, control_token, standalone_token

        choice, *others = parse_choices(compute, flags.parse_options(option))
        if others:
            raise UsageError(f"A worker hosts one backend, not {compute!r}; start one for each.")
        host, port = split_address(listen)
        token = standalone_token(
            control_token(token_file), configured_token(), host, "a worker", "--token-file"
        )
        settings = WorkerSettings(
            threads or available_cores(),
            hang_timeout,
            allow_fault_injection,
            read_tls(worker_tls),
            standalone=True,
        )
        start = pkgutil.resolve_name("dinfer_workers.worker:Worker")
        with contextlib.ExitStack() as cleanup:
            running = start(choice, host, port, token, settings)
            cleanup.callback(running.close, DRAIN_SECONDS)
            if as_json:
                console.print_json({"address": running.address, "backend": choice.name}, one_line=True)
            else:
                console.print_line(f"Hosting {choice.name} on {running.address}")
            wait_for_ever()
