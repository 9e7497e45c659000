"""A server's log on stderr: as text, or as one JSON object a line."""

import contextlib
import io
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

import typer

from dinfer.errors import Error, UsageError, brief
from dinfer.formatting import printable

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_RAY_PREFIX = re.compile(r"\((?:raylet|(?:(?P<process>\S+) )?pid=(?P<pid>\d+))(?:, ip=(?P<host>\S+))?\) ")


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class ServerLog:
    """While it is entered, stdout is kept for the announcement: Ray prints its notices there."""

    def __init__(self, log_format: LogFormat) -> None:
        self.is_json = log_format == LogFormat.json
        self._stdout = sys.stdout
        self._handler = logging.StreamHandler(sys.stderr)
        self._handler.setFormatter(_Json() if self.is_json else _Text())
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        own = logging.getLogger("dinfer")
        self._undo.callback(own.setLevel, own.level)
        own.setLevel(logging.INFO)
        logging.root.addHandler(self._handler)
        self._undo.callback(logging.root.removeHandler, self._handler)
        if not sys.stderr.isatty():
            os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        if self.is_json:
            # Or a line that cannot be written would be reported to the same handler, for ever.
            self._handler.handleError = lambda record: None  # type: ignore[method-assign]
            self._undo.enter_context(contextlib.redirect_stderr(_Printed(self._handler)))
        self._undo.enter_context(contextlib.redirect_stdout(sys.stderr))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._undo:
            if self.is_json and isinstance(error, Exception):
                expected = isinstance(error, Error)
                text = str(error) if expected else f"{type(error).__name__}: {brief(error)}"
                logging.getLogger("dinfer").error("%s", text, exc_info=None if expected else error)
                raise typer.Exit(2 if isinstance(error, UsageError) else 1)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Text is for someone who waits, and is shown as progress."""
        if self.is_json:
            yield
            return
        from dinfer.cli.console import showing_progress

        logging.root.removeHandler(self._handler)
        with showing_progress():
            yield
        logging.root.addHandler(self._handler)

    def announcing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.redirect_stdout(self._stdout)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{_time_of(record)} {record.levelname.lower()} {record.getMessage()}"
        return "\n  ".join(map(printable, [line, *_traceback_of(record).splitlines()]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if text := _traceback_of(record):
            line["traceback"] = text
        return json.dumps(line, default=str)


class _Printed(io.TextIOBase):
    """Makes a record of each `print`, which is how Ray passes on its workers' output."""

    encoding = "utf-8"

    def __init__(self, handler: logging.Handler) -> None:
        self._handler = handler
        self._thread = threading.local()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        whole = getattr(self._thread, "unfinished", "") + text
        self._thread.unfinished = "" if whole.endswith("\n") else whole
        if whole.endswith("\n") and (message := _COLOURS.sub("", whole).strip()):
            prefix = _RAY_PREFIX.match(message)
            found = prefix.groupdict() if prefix else {}
            fields = {key: int(value) if key == "pid" else value for key, value in found.items() if value}
            name, start = ("ray", prefix.end()) if prefix else ("output", 0)
            record = logging.LogRecord(name, logging.WARNING, "", 0, message[start:], None, None)
            record.fields = fields
            self._handler.handle(record)
        return len(text)


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _traceback_of(record: logging.LogRecord) -> str:
    """One from the gateway comes as text."""
    return "".join(traceback.format_exception(*record.exc_info)) if record.exc_info else record.exc_text or ""
