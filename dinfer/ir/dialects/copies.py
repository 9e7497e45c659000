"""A model is read from private copies of its files, so nothing that later happens to those can reach it.

A mapping of the file itself would follow its new content, and end the process if the file were cut short.
"""

import contextlib
import mmap
import os
import shutil
from pathlib import Path
from typing import BinaryIO

from dinfer.errors import UnavailableError
from dinfer.ir.graph import MappedFile
from dinfer.ir.graph.scratch import scratch_file

_PIECE_BYTES = 2 << 20


class Copies(contextlib.ExitStack):
    """Those of one model. They outlast its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[BinaryIO, MappedFile] | None = None
        self._used = self._total = 0
        self._originals: dict[Path, tuple[int, ...]] = {}

    def of(self, path: Path) -> MappedFile:
        """Raises OSError if the file cannot be opened."""
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            try:
                content = self._copy(file, before.st_size, str(path))
            except OSError as error:
                raise UnavailableError(
                    f"Cannot make a temporary copy of {path}, which has {before.st_size:,} bytes: "
                    f"{error.strerror}. TMPDIR must name a folder with room for it."
                ) from None
            if _state(os.fstat(file.fileno())) != _state(before):
                raise changed(path)
        self._originals[path] = _state(before)
        return content

    def _copy(self, file: BinaryIO, size: int, name: str) -> MappedFile:
        """A model may have a file for each tensor, and a mapping for each would run out of descriptors.

        So copies share temporary files, of which each is as large as all before it.
        """
        start = self._used + -self._used % mmap.PAGESIZE
        if self._latest and start + size <= self._latest[1].size:
            target, whole = self._latest
            target.seek(start)
            shutil.copyfileobj(file, target, _PIECE_BYTES)
            target.flush()
        else:
            start, room = 0, max(size, self._total)
            target = scratch_file(room)
            self.callback(_discard, target)
            shutil.copyfileobj(file, target, _PIECE_BYTES)
            target.truncate(room)
            whole = MappedFile(target, name)
        self._latest, self._used = (target, whole), start + size
        self._total += size + mmap.PAGESIZE
        return whole.part(start, size, name)

    def check_belong_together(self) -> None:
        """Files that were each whole may yet come from two exports, if one was replaced in between."""
        if len(self._originals) > 1:
            for path, state in self._originals.items():
                if not path.exists() or _state(path.stat()) != state:
                    raise changed(path)


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a write that failed fails again
        file.close()


def changed(path: str | os.PathLike[str]) -> UnavailableError:
    return UnavailableError(f"{path} changed while it was read; load it again once it is whole.")


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
