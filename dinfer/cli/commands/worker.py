import contextlib
import pkgutil
from typing import Annotated, Any

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.cli.lifetime import stopping_on_signals, wait_for_ever
from dinfer.errors import UsageError
from dinfer.options.declaring import declared
from dinfer.options.server import WorkerOptions

_FLAGS = OptionFlags(*declared(WorkerOptions), "threads", "options", "worker_tls")


@_FLAGS.add_to()
def worker(
    compute: Annotated[
        str, typer.Option("-c", "--compute", metavar="BACKEND", help="The backend to host, or NAME=BACKEND.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes any free one.")
    ] = "127.0.0.1:8100",
    token_file: flags.WorkerTokenFile = None,
    as_json: flags.AsJson = False,
    **given: Any,
) -> None:
    """Host one backend with no Ray, for others to use with --remote."""
    with stopping_on_signals():
        from dinfer.backend.registry import parse_choices
        from dinfer.cli import console
        from dinfer.machine import available_cores
        from dinfer.runtime.settings import DRAIN_SECONDS, WorkerSettings
        from dinfer.runtime.wire.address import split_address
        from dinfer.runtime.wire.tls import worker_tls
        from dinfer.runtime.wire.tokens import configured_token, control_token, standalone_token

        options = _FLAGS.read(given)
        choice, *others = parse_choices(compute, options.options)
        if others:
            raise UsageError(f"A worker hosts one backend, not {compute!r}; start one for each.")
        host, port = split_address(listen)
        token = standalone_token(
            control_token(token_file), configured_token(), host, "a worker", "--token-file"
        )
        threads, tls = options.threads or available_cores(), worker_tls(options.worker_tls)
        settings = WorkerSettings.of(options, threads=threads, tls=tls, standalone=True)
        start = pkgutil.resolve_name("dinfer_workers.worker:Worker")
        with contextlib.ExitStack() as cleanup:
            running = start(choice, host, port, token, settings)
            cleanup.callback(running.close, DRAIN_SECONDS)
            if as_json:
                console.print_json({"address": running.address, "backend": choice.name}, one_line=True)
            else:
                console.print_line(f"Hosting {choice.name} on {running.address}")
            wait_for_ever()
