"""A model is read from private copies of its files, so nothing that later happens to those can reach it.

A mapping of the file itself would follow its new content, and end the process if the file were cut short.
"""

import os
import shutil
from pathlib import Path

from dinfer.errors import UnavailableError
from dinfer.graph import MappedFile
from dinfer.graph.scratch import scratch_file

_PIECE_BYTES = 2 << 20


class Copies:
    """Those of one model."""

    def __init__(self) -> None:
        self._originals: dict[Path, tuple[int, ...]] = {}

    def of(self, path: Path) -> MappedFile:
        """Raises OSError if the file cannot be opened."""
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            try:
                with scratch_file(before.st_size) as copy:
                    shutil.copyfileobj(file, copy, _PIECE_BYTES)
                    copy.flush()
                    content = MappedFile(copy, str(path))
            except OSError as error:
                raise UnavailableError(
                    f"Cannot make a temporary copy of {path}, which has {before.st_size:,} bytes: "
                    f"{error.strerror}. TMPDIR must name a folder with room for it."
                ) from None
            if _state(os.fstat(file.fileno())) != _state(before):
                raise changed(path)
        self._originals[path] = _state(before)
        return content

    def check_belong_together(self) -> None:
        """Files that were each whole may yet come from two exports, if one was replaced in between."""
        if len(self._originals) > 1:
            for path, state in self._originals.items():
                if not path.exists() or _state(path.stat()) != state:
                    raise changed(path)


def changed(path: str | os.PathLike[str]) -> UnavailableError:
    return UnavailableError(f"{path} changed while it was read; load it again once it is whole.")


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
