import contextlib
import time
from typing import Annotated, Any

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.errors import InputError, UsageError
from dinfer.options.declaring import Section, declared
from dinfer.options.model import OptimizerOptions, PartitionOptions

_FLAGS = OptionFlags(
    *"backends stages threads options fallback plan max_context".split(),
    *declared(OptimizerOptions),
    *declared(PartitionOptions),
    threads={"unset": "all cores"},
)
_OF_ACCESS = "token_file", "tls", "tls_cert", "tls_key", "tls_ca"


@_FLAGS.add_to(**dict.fromkeys(_OF_ACCESS, Section.SECURITY))
def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A decoder's export: its folder, its .onnx file or hf://. With -u, its name on the server.",
            show_default=False,
        ),
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to answer.", show_default=False)],
    url: Annotated[
        str | None, typer.Option("-u", "--url", metavar="HOST:PORT", help="Ask this server's gRPC port.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to generate.")] = 512,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="How random the text is, up to 2. 0 takes the likeliest token.")
    ] = 0,
    top_p: Annotated[
        float,
        typer.Option(metavar="SHARE", help="Draw from the likeliest tokens that add up to this probability."),
    ] = 1,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="A seed that makes the draws repeatable.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End the answer before this text. Repeat it for several."),
    ] = None,
    as_json: flags.AsJson = False,
    version: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The model's version. [default: the newest]")
    ] = None,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    **given: Any,
) -> None:
    """Stream a language model's answer to a prompt, in this process or from a server."""
    from dinfer.cli.views.generate import print_text
    from dinfer.runtime.load_settings import LoadSettings
    from dinfer.serving.generation.settings import checked_text, read_settings
    from dinfer.tools.generate import local_writer, served_writer

    options, access = _FLAGS.read(given), (token_file, tls, tls_cert, tls_key, tls_ca)
    fields = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
    }
    try:  # before a model is loaded
        checked_text("PROMPT", prompt)
        read_settings(fields)
    except InputError as error:
        raise UsageError(str(error)) from None
    if url is not None and options != type(options)():
        raise UsageError("A server has planned its model already, so -u takes no flags for planning.")
    if url is None and (version is not None or any(access)):
        raise UsageError("--version, --token-file and the flags for TLS need -u.")
    with contextlib.ExitStack() as stack:
        if url is None:
            settings = LoadSettings.of(options, max_streams=1)
            write = stack.enter_context(local_writer(model, settings, options.plan, raw))
        else:
            write = served_writer(stack.enter_context(flags.connect(url, *access)), model, version, raw)
        since = time.perf_counter()
        print_text(stack.enter_context(contextlib.closing(write(prompt, fields))), since, as_json)
