from dinfer.cli.flags import shared as flags

_ANSWER_SECONDS = 10.0


def status(
    url: flags.Url = flags.DEFAULT_URL,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show a server's models and workers."""
    from dinfer.cli import console
    from dinfer.cli.views import plans as views

    with flags.connect(url, token_file, tls, tls_cert, tls_key, tls_ca) as client:
        report = client.status(timeout=_ANSWER_SECONDS)
    if as_json:
        console.print_json(report)
    else:
        views.print_status(report)
