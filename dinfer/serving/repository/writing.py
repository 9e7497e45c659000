"""Finds a file that has its full size but not yet its content, which no parser could tell."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from dinfer.errors import UnavailableError

# A finished file has holes too, where a file system or a copying tool saves the room that zeros take.
HOLES_SETTLE_SECONDS = 60


def check_finished(files: Collection[Path]) -> None:
    for path, process in _writers(files):
        raise UnavailableError(f"{path} is still open for writing in process {process}.")
    for path in filter(_has_new_holes, files):
        raise UnavailableError(
            f"{path} has parts that are not yet written. If it is a finished sparse file, "
            f"it can be loaded {HOLES_SETTLE_SECONDS} s after its last change."
        )


def _writers(files: Collection[Path]) -> Iterator[tuple[Path, int]]:
    """Among the processes that this one may look at."""
    names = {os.path.realpath(path): path for path in files}
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # it has just been closed
            # The permissions of such a link are the mode in which its file was opened.
            if (path := names.get(os.readlink(link))) and os.lstat(link).st_mode & stat.S_IWUSR:
                process, descriptor = map(int, link.split("/")[2::2])
                # A program may write a temporary file to its end, and keep it open while it serves it.
                if process != os.getpid() or os.lseek(descriptor, 0, os.SEEK_CUR) != path.stat().st_size:
                    yield path, process


def _has_new_holes(path: Path) -> bool:
    with contextlib.suppress(OSError):  # reading the model reports it
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and abs(time.time() - status.st_ctime) < HOLES_SETTLE_SECONDS:
            with path.open("rb") as file:
                return os.lseek(file.fileno(), 0, os.SEEK_HOLE) < status.st_size
    return False
