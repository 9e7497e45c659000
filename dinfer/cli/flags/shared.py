"""Flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dinfer.cli.flags.options import flag_of, read_flag

if TYPE_CHECKING:
    from dinfer.client import Client

ModelFile = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An .onnx or .tflite file, or hf://OWNER/REPO/FILE.", show_default=False
    ),
]
Shapes = Annotated[list[str] | None, flag_of("shapes")]
TokenFile = Annotated[Path | None, flag_of("token_file")]
ControlTokenFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A file with the control token, in place of DINFER_CONTROL_TOKEN."),
]
WorkerTokenFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A file with the workers' token, in place of DINFER_CONTROL_TOKEN."),
]
UseTls = Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the system's roots.")]
TlsCert = Annotated[Path | None, typer.Option(metavar="FILE", help="This end's certificate, for TLS.")]
TlsKey = Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's private key.")]
TlsCa = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The other end must have a certificate signed by this.")
]
Url = Annotated[str, typer.Option("-u", "--url", metavar="HOST:PORT", help="The server.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = "127.0.0.1:8001"
RAY_IF_GIVEN = {"help": "Run on workers of this Ray; local starts an embedded one.", "unset": ""}
"""How --ray differs in the commands that otherwise run in this process."""


def parse_shapes(entries: list[str] | None) -> dict[str, tuple[int, ...]]:
    return read_flag("shapes", entries) or {}


def split_commas(entries: list[str] | None) -> list[str]:
    return [part for entry in entries or () for part in entry.split(",")]


def connect(
    url: str,
    token_file: Path | None,
    tls: bool,
    cert: Path | None,
    key: Path | None,
    ca: Path | None,
    control: bool = False,
) -> "Client":
    from dinfer.client import Client
    from dinfer.runtime.wire.tls import Tls
    from dinfer.runtime.wire.tokens import configured_token, control_token

    files = Tls(cert=cert, key=key, ca=ca)
    token = (control_token(token_file) if control else None) or configured_token(token_file)
    return Client(url, token=token, tls=files if cert or ca else tls)
