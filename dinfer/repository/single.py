"""One model, given by itself."""

import os
from collections.abc import Mapping
from pathlib import Path

from dinfer.graph import Graph
from dinfer.network import ModelSource, read_graphs
from dinfer.repository.entries import Configuration, Entry, Stamp, Version, stamp_of
from dinfer.repository.folder import with_companions
from dinfer.repository.snapshot import read_snapshot

# A larger model that is not expected to change is read in place, since its copy may not fit.
_MOST_BYTES_COPIED = 1 << 30


class SingleModel:
    def __init__(self, source: ModelSource, name: str, may_change: bool) -> None:
        """It is read at once, so that a wrong file is reported before anything is started."""
        self._source, self._name, self._may_change = source, name, may_change
        self._latest = self._version()
        self.graphs = self._read(self._latest)

    def scan(self) -> Mapping[str, Stamp]:
        return {self._name: self._version().stamp}

    def entry(self, name: str) -> Entry:
        return Entry(name, [self._version()], Configuration())

    def read(self, version: Version) -> Mapping[str, Graph]:
        if version != self._latest:
            self.graphs, self._latest = self._read(version), version
        return self.graphs

    def contains(self, stamp: Stamp) -> bool:
        return True

    def _version(self) -> Version:
        files = with_companions(Path(self._source)) if isinstance(self._source, str | os.PathLike) else ()
        return Version("1", self._source, stamp_of(files))

    def _read(self, version: Version) -> Mapping[str, Graph]:
        if self._may_change or sum(size for _, _, size, _ in version.stamp) <= _MOST_BYTES_COPIED:
            return read_snapshot(version)
        return read_graphs(version.source)
