"""Finds the signs that a file is still being copied, which no parser could see."""

import contextlib
import glob
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from dinfer import timers
from dinfer.errors import UnavailableError

# The names under which rsync, aws and other tools write a file, before they rename it.
_UNFINISHED = "part|partial|filepart|tmp|gstmp|crdownload|incomplete"
_DRAFTS = [
    re.compile(r"\.(.+)\.\w{6}"),
    re.compile(r"(.+)\.[0-9a-fA-F]{8}(?:\.partial)?"),
    re.compile(rf"(.+?)_?\.(?:{_UNFINISHED})"),
]


def check_finished(files: Collection[Path]) -> None:
    _check_closed(files)
    for path in filter(_has_new_holes, files):
        raise UnavailableError(
            f"{path} has parts that are not yet written. If it is a finished sparse file, "
            f"it can be loaded {timers.HOLES_SETTLE.seconds:g} s after its last change."
        )


def check_no_copy_is_seen(files: Collection[Path]) -> None:
    """For files that are said to be whole. Looking for a writer is slow, so that needs a reason."""
    if any(map(_has_new_holes, files)) or (len(files) > 1 and any(map(_is_new, files))):
        _check_closed(files)


def check_no_drafts(files: Collection[Path], since: float) -> None:
    """Of a copy that is still going on, and was last written to after `since`."""
    wanted = set(files)
    for folder in {path.parent for path in files}:
        with contextlib.suppress(OSError):  # a draft has just been renamed, which the read notices
            for draft in folder.iterdir():
                names = (found[1] for pattern in _DRAFTS if (found := pattern.fullmatch(draft.name)))
                for path in wanted.intersection(folder / name for name in names):
                    if draft.stat().st_ctime >= since and (_is_new(draft) or any(_writers([draft]))):
                        raise UnavailableError(f"{path} is about to be replaced by {draft.name}.")


def _check_closed(files: Collection[Path]) -> None:
    for path, process in _writers(files):
        raise UnavailableError(f"{path} is still open for writing in process {process}.")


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


def _is_new(path: Path) -> bool:
    with contextlib.suppress(OSError):  # reading the model reports it
        return abs(time.time() - path.stat().st_ctime) < timers.HOLES_SETTLE.seconds
    return False


def _has_new_holes(path: Path) -> bool:
    """A finished file has some too, where a file system or a copying tool saves the room that zeros take."""
    with contextlib.suppress(OSError):  # reading the model reports it
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and _is_new(path):
            with path.open("rb") as file:
                return os.lseek(file.fileno(), 0, os.SEEK_HOLE) < status.st_size
    return False
