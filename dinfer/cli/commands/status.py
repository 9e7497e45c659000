from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags
from dinfer.errors import Error, UsageError

_ANSWER_SECONDS = 10.0


def status(
    url: flags.Url = flags.DEFAULT_URL,
    check: Annotated[
        bool, typer.Option("--check", help="Print only what is wrong, and exit with 1 if anything is.")
    ] = False,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show a server's models, workers, recent events and problems."""
    from dinfer.cli import console
    from dinfer.cli.views import status as views

    try:
        with flags.connect(url, token_file, tls, tls_cert, tls_key, tls_ca) as client:
            report = client.status(timeout=_ANSWER_SECONDS)
    except Error as error:
        if not check or isinstance(error, UsageError):
            raise
        report = {"problems": [{"subject": "server", "text": str(error)}]}
    if as_json:
        console.print_json(report)
    elif check:
        for line in views.problem_lines(report) or ["Nothing is wrong."]:
            console.print_line(line)
    else:
        views.print_status(report)
    if check and report["problems"]:
        raise typer.Exit(1)
