"""Reports in files and folders, which shards on other machines may be writing at the same time."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from dinfer.errors import Error, NotFoundError
from dinfer.ir.tensorfiles import check_writable
from dinfer.ir.tensorfiles.shapes import counted
from dinfer.text import decode_text
from dinfer.tools.loadtest.report import Report, merge
from dinfer.tools.loadtest.report_format import reports_in

STANDARD_INPUT = "-"

_POLL_SECONDS = 0.2


def prepare_to_write(path: Path) -> None:
    """So that a wrong path is found before the run, not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder {path.parent}: {error.strerror}.") from error
    check_writable([path])


def write_whole(path: Path, text: str) -> None:
    """A reader sees all or nothing. The draft's name is random, as pods on one volume share process ids."""
    data, draft = text.encode(errors="replace"), path.resolve().with_name(f".dinfer-{uuid.uuid4().hex}")
    is_stream = str(path) in ("/dev/stdout", "/dev/stderr") or (path.exists() and not path.is_file())
    try:
        with path.open("ab") if is_stream else draft.open("wb") as file:
            file.write(data)
            if not is_stream:
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path.resolve())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def gather(paths: Sequence[str], shards: int | None = None, wait_seconds: float = 0) -> Report:
    """All the reports, merged. With `shards` there must be that many, and they have some time to appear."""
    deadline = time.monotonic() + wait_seconds
    piped = dict(_numbered(_read_standard_input(), "standard input")) if STANDARD_INPUT in paths else {}
    places = [Path(path) for path in paths if path != STANDARD_INPUT]
    names = ", ".join("standard input" if path == STANDARD_INPUT else path for path in paths)
    while True:
        may_wait = bool(places) and time.monotonic() < deadline
        try:
            reports = piped | {source: report for place in places for source, report in _reports_at(place)}
        except Error:
            if not may_wait:
                raise
            reports = {}  # a file may be yet to come, or be half copied
        count = len({shard.id for report in reports.values() for shard in report.shards})
        if shards is None or count >= shards or not may_wait:
            break
        time.sleep(_POLL_SECONDS)
    merged = merge(reports) if reports else None
    if shards is not None and count != shards:
        waited = f" after {wait_seconds:g} s" if wait_seconds and places else ""
        hint = "Are some left from an earlier run?" if count > shards else "Did the others fail?"
        raise Error(
            f"Expected {counted(shards, 'shard')} in {names}, but found {count}"
            f"{waited if count < shards else ''}. {hint}"
        )
    if merged is None or not count:
        raise NotFoundError(
            f"There is no report in {names}; `dinfer loadtest` makes one with --out or --json."
        )
    return merged


def _read_standard_input() -> str:
    """A log, in which other programs may have written any bytes. The reports among them are ASCII."""
    return sys.stdin.buffer.read().decode(errors="replace")


def _reports_at(place: Path) -> Iterator[tuple[str, Report]]:
    """A folder may hold other files too, but a file that is named must hold a report."""
    is_folder = place.is_dir()
    for path in sorted(place.glob("[!.]*.json")) if is_folder else [place]:
        try:
            found = list(_numbered(decode_text(path.read_bytes(), path, Error), str(path)))
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}.") from error
        if not found and not is_folder:
            raise Error(f"{path} holds no report of `dinfer loadtest`.")
        yield from found


def _numbered(text: str, source: str) -> Iterator[tuple[str, Report]]:
    for number, report in enumerate(reports_in(text, source), 1):
        yield source if number == 1 else f"report {number} of {source}", report
