"""One model, given by itself."""

from collections.abc import Mapping
from pathlib import Path

from dinfer.graph import Graph
from dinfer.network import ModelSource, Network, read_graphs
from dinfer.repository.entries import Configuration, Entry, Stamp, Version, stamp_of
from dinfer.repository.folder import with_companions
from dinfer.repository.snapshot import read_snapshot


class SingleModel:
    def __init__(self, source: ModelSource, name: str, may_change: bool) -> None:
        """It is read at once, so that a wrong file is reported before anything is started."""
        self._source, self._name, self._may_change = source, name, may_change
        self._first = self._version()
        self.graphs = self._read(self._first)

    def scan(self) -> Mapping[str, Stamp]:
        return {self._name: self._version().stamp}

    def entry(self, name: str) -> Entry:
        return Entry(name, [self._version()], Configuration())

    def read(self, version: Version) -> Mapping[str, Graph]:
        return self.graphs if version == self._first else self._read(version)

    def contains(self, stamp: Stamp) -> bool:
        return True

    def _version(self) -> Version:
        if isinstance(self._source, Network) or not self._may_change:
            return Version("1", self._source, frozenset())
        return Version("1", self._source, stamp_of(with_companions(Path(self._source))))

    def _read(self, version: Version) -> Mapping[str, Graph]:
        return read_snapshot(version) if self._may_change else read_graphs(version.source)
