"""Where temporary copies of weights go. On a tmpfs they would take memory, and no process would show it."""

import logging
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)

_LARGE_BYTES = 64 << 20
_USUALLY_ON_DISK = "/var/tmp"
_MOUNTS = Path("/proc/self/mountinfo")


def scratch_file(size: int) -> BinaryIO:
    """A file with no name, which no crash can leak, for about `size` bytes."""
    return tempfile.TemporaryFile(prefix="dinfer-", dir=scratch_root(size))


def scratch_folder(size: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dinfer-", dir=scratch_root(size))


def scratch_root(size: int) -> str:
    usual = tempfile.gettempdir()
    return usual if size < _LARGE_BYTES else _on_disk(usual, is_chosen="TMPDIR" in os.environ)


@cache
def _on_disk(usual: str, is_chosen: bool) -> str:
    if not _is_memory(usual):
        return usual
    if not is_chosen and os.access(_USUALLY_ON_DISK, os.W_OK) and not _is_memory(_USUALLY_ON_DISK):
        return _USUALLY_ON_DISK
    logger.warning("%s is in memory, and copies of weights go there. Set TMPDIR to a folder on disk.", usual)
    return usual


def _is_memory(folder: str) -> bool:
    try:
        device, mounts = os.stat(folder).st_dev, _MOUNTS.read_text(errors="replace")
    except OSError:  # not Linux
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = (line.partition(" - ")[2].split()[0] for line in mounts.splitlines() if line.split()[2] == number)
    return next(kinds, "") in ("tmpfs", "ramfs")
