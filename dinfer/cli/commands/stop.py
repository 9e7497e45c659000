from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags


def stop(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[DEPLOYMENT]", help="Its name. [default: the only one]", show_default=False),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="The Ray that it runs on. [default: RAY_ADDRESS, else this node's]"
        ),
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Remove a deployment from a Ray cluster, once its requests have been answered."""
    import contextlib
    import os
    import sys

    from dinfer.cli import console
    from dinfer.errors import UsageError
    from dinfer.serving.coordinator.ray.session import EMBEDDED, ray_session

    if (address := ray or os.environ.get("RAY_ADDRESS") or "auto") == EMBEDDED:
        raise UsageError("An embedded Ray ends with its command; stop that with Ctrl-C or SIGTERM.")
    with contextlib.redirect_stdout(sys.stderr), ray_session(address):  # Ray prints its notices to stdout
        from dinfer.serving.coordinator.ray.removal import remove

        name = remove(name)
    if as_json:
        console.print_json({"deployment": name})
    else:
        console.print_line(f"Stopped {name}")
