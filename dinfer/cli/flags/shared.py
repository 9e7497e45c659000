"""Flags that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dinfer.errors import UsageError

if TYPE_CHECKING:
    from dinfer.client import Client

ModelFile = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An .onnx or .tflite file, or hf://OWNER/REPO/FILE.", show_default=False
    ),
]
Compute = Annotated[
    list[str] | None,
    typer.Option(
        "-c",
        "--compute",
        metavar="A,B",
        help="Backends by preference; NAME=BACKEND names an instance; auto measures them. "
        "[default: the format's engine, reference]",
    ),
]
Stages = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Cut the model into N stages of similar cost.")
]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Threads for each worker's engine.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,128", help="The typical shape of an input with free dimensions."),
]
SignatureName = Annotated[str | None, typer.Option("--signature", metavar="NAME", help="A TFLite signature.")]
BackendOptions = Annotated[
    list[str] | None,
    typer.Option("-O", "--option", metavar="BACKEND.KEY=VALUE", help="An option of a backend."),
]
NoOptimize = Annotated[bool, typer.Option("--no-optimize", help="Leave the layers as the file has them.")]
Fp16 = Annotated[bool, typer.Option("--fp16", help="Reduce float32 to float16, which changes answers.")]
Remote = Annotated[list[str] | None, typer.Option(metavar="HOST:PORT", help="Use this `dinfer worker`.")]
TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds the token, in place of DINFER_TOKEN.")
]
WorkerTokenFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Holds the workers' token, in place of DINFER_CONTROL_TOKEN."),
]
WorkerTls = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Mutual TLS between workers, from its tls.crt, tls.key and ca.crt."),
]
UseTls = Annotated[bool, typer.Option("--tls", help="Use TLS, and trust the system's roots.")]
TlsCert = Annotated[Path | None, typer.Option(metavar="FILE", help="This end's certificate, for TLS.")]
TlsKey = Annotated[Path | None, typer.Option(metavar="FILE", help="Its key.")]
TlsCa = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The other end must have a certificate signed by this.")
]
NoFallback = Annotated[
    bool,
    typer.Option(
        "--no-fallback", help="A backend's failure is an error; its layers do not move to the next."
    ),
]
HangTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="A worker on which one run lasts this long is ended.")
]
AllowFaultInjection = Annotated[
    bool, typer.Option("--allow-fault-injection", help="Take rules from dinfer.testing. Only for tests.")
]
Url = Annotated[str, typer.Option("-u", "--url", metavar="HOST:PORT", help="The server.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = "127.0.0.1:8001"


def parse_options(entries: list[str] | None) -> dict[str, str]:
    options = {}
    for entry in entries or ():
        key, equals, value = entry.partition("=")
        if not key or not equals:
            raise UsageError(f"-O takes BACKEND.KEY=VALUE, not {entry!r}.")
        options[key] = value
    return options


def parse_shapes(entries: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in entries or ():
        match = re.fullmatch(r"(.+)=\s*([0-9]+(?:\s*[,x]\s*[0-9]+)*)", entry)
        if match is None:
            raise UsageError(f"--shape takes NAME=1,128, not {entry!r}.")
        shapes[match[1]] = tuple(map(int, re.split("[,x]", match[2])))
    return shapes


def split_commas(entries: list[str] | None) -> list[str]:
    return [part for entry in entries or () for part in entry.split(",")]


def connect(
    url: str, token_file: Path | None, tls: bool, cert: Path | None, key: Path | None, ca: Path | None
) -> "Client":
    from dinfer.client import Client
    from dinfer.runtime.wire.tls import Tls
    from dinfer.runtime.wire.tokens import configured_token

    files = Tls(cert=cert, key=key, ca=ca)
    return Client(url, token=configured_token(token_file), tls=files if cert or ca else tls)
