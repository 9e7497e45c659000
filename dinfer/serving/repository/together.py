"""Keeps a model's file from being read with the external data of another export.

Nothing in the files need tell one export from the next: after more training, even the lengths are the same.
So files that were read together are read again only when all of them have been written, or none.
A first read has only their ages to go by.
"""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dinfer import timers
from dinfer.errors import ModelError, listing
from dinfer.ir.dialects.files import data_files_of
from dinfer.serving.repository.writing import check_no_drafts

logger = logging.getLogger(__name__)

# Files that were written further apart than this are not of one copy.
ONE_COPY_SECONDS = 600.0
# And those that were written closer than this are of one export.
_ONE_EXPORT_SECONDS = 1.0


class _State(NamedTuple):
    content: tuple[int, ...]
    attributes: tuple[int, ...]
    changed: float

    def is_written_since(self, earlier: "_State") -> bool:
        """A copy may keep the old size and time, while a chmod or a new link writes nothing."""
        is_unexplained = self.changed != earlier.changed and self.attributes == earlier.attributes
        return self.content != earlier.content or is_unexplained


class ReadTogether:
    def __init__(self) -> None:
        self._last_read: dict[Path, tuple[str, Mapping[Path, _State]]] = {}
        """For each model's file: the folder that it really was in, and the states of it and its data."""

    def forget(self, files: Collection[Path]) -> None:
        for path in files:
            self._last_read[path] = "", {}

    @contextlib.contextmanager
    def reading(self, model: Path) -> Iterator[None]:
        """Raises a ModelError if only some of its files are new. A read that fails is not remembered."""
        checksums, folder = data_files_of(model), os.path.realpath(model.parent)
        now = dict(_states_of([model, *checksums]))
        if model not in self._last_read and len(now) > 1:
            _check_first(model, checksums, now)
        earlier_folder, earlier = self._last_read.get(model, ("", {}))
        # A link that is pointed at another folder changes all its files at once.
        if folder == earlier_folder and model in now:
            _check(model, checksums, earlier, now)
        yield
        self._last_read[model] = folder, now


def _check(
    model: Path, checksums: Mapping[Path, str], earlier: Mapping[Path, _State], now: Mapping[Path, _State]
) -> None:
    new = [path for path in now if path not in earlier or now[path].is_written_since(earlier[path])]
    old = [path for path in now if path not in new]
    if not new or not old or _ends_a_copy(new, old, earlier, now):
        return
    if not all(_has_checksum(path, checksums[path]) for path in (old if model in new else new)):
        raise ModelError(
            f"{_partly_new(model, new, old)} It will be loaded when the rest have been copied; "
            "if they are to stay as they are, `touch` them."
        )


def _check_first(model: Path, checksums: Mapping[Path, str], now: Mapping[Path, _State]) -> None:
    """Files of different ages may also be a slow download or an edited graph, so age alone refuses none."""
    latest = max(state.changed for state in now.values())
    old = [path for path, state in now.items() if latest - state.changed > _ONE_EXPORT_SECONDS]
    new, age = [path for path in now if path not in old], abs(time.time() - latest)
    check_no_drafts(old, latest - _ONE_EXPORT_SECONDS)
    if not old or age > ONE_COPY_SECONDS:
        return
    doubtful = old if model in new else new
    for path in doubtful:
        if checksums.get(path) and not _has_checksum(path, checksums[path]):
            raise ModelError(
                f"{_partly_new(model, new, old)} The graph states another checksum for {path.name!r}."
            )
    if (pause := timers.COPY_PAUSE.seconds - age) > 0 and not all(map(checksums.get, doubtful)):
        logger.info("%s Waiting in case the rest are being copied.", _partly_new(model, new, old))
        time.sleep(pause)  # if any come, the read finds that its files have changed
        check_no_drafts(old, latest - _ONE_EXPORT_SECONDS)


def _partly_new(model: Path, new: Collection[Path], old: Collection[Path]) -> str:
    changed, unchanged = (listing((os.path.relpath(x, model.parent) for x in xs), 3) for xs in (new, old))
    return f"Only some of the files of {model} are new: {changed}, but not {unchanged}."


def _ends_a_copy(
    new: Collection[Path], old: Collection[Path], earlier: Mapping[Path, _State], now: Mapping[Path, _State]
) -> bool:
    """Whether the last read fell between two files of one copy, as a server's first may."""
    began = min(earlier[path].changed for path in old)
    return all(
        path in earlier and now[path].changed - began < ONE_COPY_SECONDS < began - earlier[path].changed
        for path in new
    )


def _has_checksum(path: Path, sha1: str) -> bool:
    if sha1:
        with contextlib.suppress(OSError), path.open("rb") as file:
            digest = hashlib.sha1(usedforsecurity=False)
            while piece := file.read(1 << 20):
                digest.update(piece)
            return digest.hexdigest() == sha1.lower()
    return False


def _states_of(files: Collection[Path]) -> Iterator[tuple[Path, _State]]:
    for path in filter(os.path.isfile, files):
        with contextlib.suppress(OSError):  # reading the model reports it
            found = path.stat()
            content = found.st_ino, found.st_size, found.st_mtime_ns
            attributes = found.st_mode, found.st_uid, found.st_gid, found.st_nlink
            yield path, _State(content, attributes, found.st_ctime)
