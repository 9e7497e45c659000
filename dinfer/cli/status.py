from dinfer.cli import options as flags

_ANSWER_SECONDS = 10.0


def status(url: flags.Url = flags.DEFAULT_URL, as_json: flags.AsJson = False) -> None:
    """Show a server's models and workers."""
    from dinfer.cli import console, views
    from dinfer.client import Client

    with Client(url) as client:
        report = client.status(timeout=_ANSWER_SECONDS)
    if as_json:
        console.print_json(report)
    else:
        views.print_status(report)
