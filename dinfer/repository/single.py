"""One model, given by itself."""

import os
from collections.abc import Mapping
from pathlib import Path

from dinfer.dialects.files import files_of
from dinfer.graph import Graph
from dinfer.network import ModelSource
from dinfer.repository.entries import Configuration, Entry, Stamp, Version, stamp_of
from dinfer.repository.snapshot import read_snapshot


class SingleModel:
    def __init__(self, source: ModelSource, name: str, may_change: bool) -> None:
        """It is read at once, so that a wrong file is reported before anything is started."""
        self._source, self._name, self._may_change = source, name, may_change
        self._latest = self._version()
        self.graphs = read_snapshot(self._latest, may_change)

    def scan(self) -> Mapping[str, Stamp]:
        return {self._name: self._version().stamp}

    def entry(self, name: str) -> Entry:
        return Entry(name, [self._version()], Configuration())

    def read(self, version: Version) -> Mapping[str, Graph]:
        if version != self._latest:
            self.graphs, self._latest = read_snapshot(version, self._may_change), version
        return self.graphs

    def contains(self, stamp: Stamp) -> bool:
        return True

    def _version(self) -> Version:
        files = files_of(Path(self._source)) if isinstance(self._source, str | os.PathLike) else ()
        return Version("1", self._source, stamp_of(files))
