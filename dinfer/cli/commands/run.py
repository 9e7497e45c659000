import atexit
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from dinfer.cli.flags import run as run_flags


@run_flags.add_to
def run(**given: Any) -> None:
    """Run a model, time it, and compare its answers. This takes ExecuteNetwork's flags."""
    with _collecting_seldom():
        from dinfer.cli.views.run import JsonReport, TextReport
        from dinfer.tools.run.session import Session

        flags, options, notices = run_flags.parse(given)
        report = (JsonReport if flags.as_json else TextReport)(flags.quiet)
        for text in notices:
            report.notice(text)
        Session(run_flags.run_settings(flags, options), report).run()


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Searching the imported modules for garbage, meanwhile and at exit, takes a quarter of a short run."""
    atexit.register(gc.freeze)
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
