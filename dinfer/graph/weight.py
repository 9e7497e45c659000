"""A weight is a reference to bytes, which are read only when something needs them."""

import hashlib
import mmap
import os
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dinfer.graph.tensor import Array

# Up to this size a constant travels inside its graph, since it may be a shape or a list of axes.
SMALL_WEIGHT_BYTES = 4096


class MappedFile:
    """A file mapped read-only. It stays readable if it is then deleted, or replaced by a rename."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.size = os.fstat(file.fileno()).st_size
        self.bytes = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b"")

    def detach(self) -> None:
        """Maps a private copy from now on, so that the file may be overwritten or cut short."""
        with tempfile.TemporaryFile(prefix="dinfer-") as copy:
            copy.write(self.bytes)
            copy.flush()
            self.bytes = MappedFile(copy, self.name).bytes

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            return cls(file, str(path))


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant's bytes, encoded as its dialect encodes them."""

    source: MappedFile | bytes | None = field(repr=False)
    """None in a support query, which carries no large weights."""
    offset: int
    length: int

    @classmethod
    def of(cls, value: bytes | Array) -> "Weight":
        data = value if isinstance(value, bytes) else value.tobytes()
        return cls(data, 0, len(data))

    @property
    def is_small(self) -> bool:
        return self.length <= SMALL_WEIGHT_BYTES

    def view(self) -> memoryview:
        """The bytes, without a copy. A weight that was left out of a support query reads as zeros."""
        if self.source is None:
            return np.zeros(self.length, np.uint8).data.toreadonly()
        whole = self.source.bytes if isinstance(self.source, MappedFile) else memoryview(self.source)
        return whole[self.offset : self.offset + self.length]

    @cached_property
    def digest(self) -> str:
        """The content hash by which workers know this weight."""
        return hashlib.sha256(self.view()).hexdigest()
