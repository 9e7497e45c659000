from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.flags.options import flag_of, read_flag

_ANSWER_SECONDS = 10.0
_REPLICAS = flag_of("replicas")
_REPLICAS.help = "Keep this many workers for each stage, or this range. `default` unpins them."


def load(
    name: Annotated[str, typer.Argument(help="The model's name in the repository.", show_default=False)],
    version: Annotated[
        str | None, typer.Option(metavar="N", help="Serve this version and no newer. `default` unpins it.")
    ] = None,
    replicas: Annotated[str | None, _REPLICAS] = None,
    url: flags.Url = flags.DEFAULT_URL,
    token_file: flags.ControlTokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    as_json: flags.AsJson = False,
) -> None:
    """Load a model on a running server, go back to a version of it, or scale it.

    It returns when that serves. A flag that is left out keeps what an earlier load has pinned.
    """
    from dinfer.cli import console
    from dinfer.client.messages import DEFAULT
    from dinfer.errors import UsageError
    from dinfer.formatting import counted

    if version not in (None, DEFAULT) and not str(version).isdecimal():
        raise UsageError(f"--version takes a whole number or {DEFAULT}, not {version!r}.")
    counts = replicas if replicas == DEFAULT else read_flag("replicas", replicas)
    with flags.connect(url, token_file, tls, tls_cert, tls_key, tls_ca, control=True) as client:
        client.load(name, version=version, replicas=counts)
        models = client.status(timeout=_ANSWER_SECONDS)["models"]
    served = [each for each in models if each["name"] == name and each["state"] not in ("failed", "unloaded")]
    if as_json:
        console.print_json({"models": served})
        return
    for model in served:
        stages = [
            f"{counted(len(each['workers']), 'replica')} on {each['backend']}" for each in model["stages"]
        ]
        console.print_line(", ".join([f"Serving version {model['version']} of {name}", *stages]))
    for note in dict.fromkeys(note for model in served for note in model["notes"]):
        console.print_line(note)
