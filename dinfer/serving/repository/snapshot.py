"""Reads a version as the scan found it, and not one that is being written."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dinfer.compiler.network import read_graphs
from dinfer.ir.dialects.copies import changed
from dinfer.ir.dialects.files import files_of
from dinfer.ir.graph import Graph
from dinfer.serving.repository.entries import Stamp, Version, stamp_of
from dinfer.serving.repository.together import ReadTogether
from dinfer.serving.repository.writing import check_finished, check_no_copy_is_seen


class Snapshots:
    def __init__(self, may_change: bool) -> None:
        """Where files are not expected to change, only a clear sign of a copy keeps one from being read."""
        self._may_change, self._together = may_change, ReadTogether()

    def read(self, version: Version) -> Mapping[str, Graph]:
        if not isinstance(version.source, str | os.PathLike):
            return read_graphs(version.source)
        (check_finished if self._may_change else check_no_copy_is_seen)(files_of(Path(version.source)))
        with self._together.reading(Path(version.source)):
            graphs = read_graphs(version.source)
            _check_unchanged(version)
        return graphs

    @contextlib.contextmanager
    def reading(self, version: Version) -> Iterator[None]:
        if self._may_change:
            check_finished([file for file, *_ in version.stamp])
        yield
        _check_unchanged(version)

    def trust(self, stamp: Stamp) -> None:
        self._together.forget([file for file, *_ in stamp])


def _check_unchanged(version: Version) -> None:
    if stamp_of(file for file, *_ in version.stamp) != version.stamp:
        raise changed(str(version.source))
