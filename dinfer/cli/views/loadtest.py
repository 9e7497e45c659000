"""What `loadtest` prints."""

import contextlib
import shutil
import sys
from typing import TYPE_CHECKING

from dinfer.cli import console
from dinfer.formatting import printable
from dinfer.tools.loadtest.report_format import report_as_json
from dinfer.tools.loadtest.settings import Settings
from dinfer.tools.loadtest.summary import Summary
from dinfer.tools.loadtest.tables import describe_run, errors_table, format_ms, steps_table
from dinfer.tools.loadtest.verdict import Verdict

if TYPE_CHECKING:
    from dinfer.tools.loadtest.load_processes import Status

_TERMINAL_SECONDS, _LOG_SECONDS = 0.5, 5.0
_ERASE = "\r\x1b[K"


class ProgressLine:
    """On stderr: one line that a terminal redraws, or else a new one now and then.

    It is plain text, since the time that rich takes to draw would be missing from the generator.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_terminal = settings, sys.stderr.isatty()
        self._last: Status | None = None

    def show(self, status: "Status") -> None:
        last = self._last if self._last and self._last.step == status.step else None
        seconds = status.seconds - (last.seconds if last else 0)
        if seconds < (_TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS):
            return
        self._last, now = status, status.progress
        answers = now.answers - (last.progress.answers if last else 0)
        waited = now.latency_seconds - (last.progress.latency_seconds if last else 0)
        text = (
            f"{self._phase(status)}: {answers / seconds:,.0f} answers/s, "
            f"mean {format_ms(waited / answers * 1000 if answers else None)} ms, {now.errors:,} errors"
        )
        self._write(
            _ERASE + text[: shutil.get_terminal_size().columns - 1] if self._is_terminal else text + "\n"
        )

    def clear(self) -> None:
        if self._is_terminal:
            self._write(_ERASE)

    def _phase(self, status: "Status") -> str:
        settings = self._settings
        measured = status.seconds - settings.warmup
        phase = "warming up" if measured < 0 else f"{measured:.0f} of {settings.duration:g} s"
        phase = "last answers" if measured > settings.duration else phase
        return f"{settings.level_name} {settings.levels[status.step]:,.10g}, {phase}"

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone must not cost the report
            print(text, end="", file=sys.stderr, flush=True)


def print_results(summary: Summary, verdict: Verdict, as_json: bool) -> None:
    if as_json:
        # In one write, so that shards which share a pipe or a log do not mix their lines.
        sys.stdout.write(report_as_json(summary, verdict) + "\n")
        sys.stdout.flush()
    else:
        console.print_line(f"{summary.settings.model} at {summary.settings.url}: {describe_run(summary)}")
        for headers, rows in (steps_table(summary), errors_table(summary)):
            if rows:
                console.print_line()
                console.print_table(headers, rows)
    for warning in verdict.warnings:
        print("Warning:", printable(warning), file=sys.stderr, flush=True)
