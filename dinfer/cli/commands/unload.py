from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags


def unload(
    name: Annotated[str, typer.Argument(help="The model's name in the repository.", show_default=False)],
    url: flags.Url = flags.DEFAULT_URL,
    token_file: flags.ControlTokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    as_json: flags.AsJson = False,
) -> None:
    """Stop serving a model on a running server. Its requests under way are answered."""
    from dinfer.cli import console

    with flags.connect(url, token_file, tls, tls_cert, tls_key, tls_ca, control=True) as client:
        client.unload(name)
    if as_json:
        console.print_json({"model": name})
    else:
        console.print_line(f"Unloaded {name}")
