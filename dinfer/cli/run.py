from typing import Any

from dinfer.cli import run_flags


def run(**given: Any) -> None:
    """Run a model, time it, and compare its answers. This takes ExecuteNetwork's flags."""
    from dinfer.cli.run_report import notice
    from dinfer.cli.run_session import Session

    flags, notices = run_flags.parse(given)
    for text in notices:
        notice(text)
    Session(flags).run()


run.__signature__ = run_flags.signature()  # type: ignore[attr-defined]
