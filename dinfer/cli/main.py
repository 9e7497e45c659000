"""The `dinfer` command."""

import io
import os
import sys
from typing import Annotated

import typer

from dinfer.cli.commands import (
    backends,
    convert,
    generate,
    infer,
    load,
    loadtest,
    plan,
    run,
    serve,
    status,
    stop,
    unload,
    verify,
    worker,
)
from dinfer.cli.flags.options import SectionedCommand
from dinfer.errors import Error, UsageError, brief
from dinfer.formatting import printable

app = typer.Typer(
    help="Run and serve ONNX and TFLite models, split across backends and workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help would take longer than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    serve.serve,
    stop.stop,
    infer.infer,
    generate.generate,
    status.status,
    load.load,
    unload.unload,
    loadtest.loadtest,
    run.run,
    plan.plan,
    verify.verify,
    convert.convert,
    worker.worker,
    backends.backends,
):
    has_many_flags = command in (serve.serve, run.run, plan.plan, generate.generate)
    app.command(cls=SectionedCommand if has_many_flags else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dinfer {version('dinfer')}")
        raise typer.Exit


@app.callback()
def _shared_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks. It may stand anywhere.")] = False,
) -> None:
    pass


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    debug = len(arguments) < len(sys.argv) - 1
    os.environ.setdefault("GRPC_VERBOSITY", "INFO" if debug else "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="dinfer")
    except Exception as error:
        if debug:
            raise
        unexpected = f"{type(error).__name__}: {brief(error)} (--debug shows where)"
        lines = (str(error) if isinstance(error, Error) else unexpected).split("\n")
        print("dinfer:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
