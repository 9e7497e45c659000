"""One model, given by itself."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from dinfer.compiler.network import ModelSource
from dinfer.errors import UnimplementedError
from dinfer.ir.dialects.files import files_of
from dinfer.ir.graph import Graph
from dinfer.serving.generation.exports import files_beside
from dinfer.serving.repository.entries import Configuration, Entry, Stamp, Version, stamp_of
from dinfer.serving.repository.snapshot import Snapshots


class SingleModel:
    def __init__(self, source: ModelSource, name: str, may_change: bool, generates: bool = False) -> None:
        """It is read at once, so that a wrong file is reported before anything is started."""
        self._source, self._name, self._snapshots = source, name, Snapshots(may_change)
        self._generates = generates
        self._latest = self._version()
        self.graphs = self._snapshots.read(self._latest)

    def scan(self) -> Mapping[str, Stamp]:
        return {self._name: self._version().stamp}

    def entry(self, name: str, override: str = "") -> Entry:
        if override:
            raise UnimplementedError("A load can bring a config only to a server of a folder of models.")
        return Entry(name, [self._version()], Configuration())

    def read(self, version: Version) -> Mapping[str, Graph]:
        if version != self._latest:
            self.graphs, self._latest = self._snapshots.read(version), version
        return self.graphs

    def reading(self, version: Version) -> AbstractContextManager[None]:
        return self._snapshots.reading(version)

    def trust(self, stamp: Stamp) -> None:
        self._snapshots.trust(stamp)

    def contains(self, stamp: Stamp) -> bool:
        return True

    def _version(self) -> Version:
        files = files_of(Path(self._source)) if isinstance(self._source, str | os.PathLike) else []
        files += files_beside(files[0]) if files and self._generates else ()
        return Version("1", self._source, stamp_of(files))
