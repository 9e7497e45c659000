"""A model in a repository, as plain data."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from dinfer.compiler.network import ModelSource
from dinfer.ir.graph import Graph, Shape
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.gateway.catalogue import Control, Step
from dinfer.serving.gateway.contract import Sizes

Stamp = frozenset[tuple[Path, int, int, int]]
"""It changes when one of some files does: each has its inode, its size and its time."""

DEEPEST = 3
"""How many folders below a model's own are looked into, unless it has Python files."""

Kind = Literal["file", "python", "ensemble"]
KINDS = {"file": "an ONNX or TFLite model", "python": "a Python model", "ensemble": "an ensemble"}


class Listed(NamedTuple):
    """An input or output in a config.pbtxt. What is None is taken from the model."""

    name: str
    dtype: np.dtype[Any] | None = None
    dims: Sizes | None = None
    """As clients see it, and then as the model does. Neither has the batch's dimension."""
    inner: Sizes | None = None
    optional: bool = False


class ListedState(NamedTuple):
    """An output that the next step of its sequence gets as an input. No shape has the batch's dimension."""

    input: str
    output: str
    dtype: np.dtype[Any]
    dims: Sizes
    initial_dims: Shape | None = None
    """None if it has no `initial_state`."""
    initial_data: bytes | None = None
    """None is zeros."""


class Listing(NamedTuple):
    """What a config.pbtxt says of a model's tensors."""

    inputs: Sequence[Listed]
    outputs: Sequence[Listed]
    max_batch_size: int
    states: Sequence[ListedState] = ()
    controls: Sequence[Control] = ()
    """Their shapes do not have the batch's dimension."""

    @property
    def made_inputs(self) -> list[str]:
        """Those that the server gives to each step of a sequence."""
        return [*(each.input for each in self.states), *(each.tensor for each in self.controls)]


class ListedCheck(NamedTuple):
    """Its files go by their paths in a version's folder, or else in the model's."""

    inputs: str
    outputs: str
    tolerance: float | None = None


@dataclass
class Configuration:
    """What a model's own files say. It overrides the server's settings."""

    load: dict[str, Any] = field(default_factory=dict)
    """Arguments as for `dinfer.load`, and `replicas`."""
    policy: dict[str, Any] = field(default_factory=dict)
    """Fields of the gateway's Policy."""
    newest: int | None = 1
    """How many versions to serve. None is all."""
    only_versions: Sequence[int] | None = None
    file_name: str | None = None
    listing: Listing | None = None
    """None unless it has a config.pbtxt."""
    notes: list[str] = field(default_factory=list)
    stamp: Stamp = frozenset()
    """Of the files that it names and that are read later."""
    kind: Kind = "file"
    folder: Path = field(default_factory=Path)
    checks: Sequence[ListedCheck] = ()
    stated: ModelConfig = field(default_factory=ModelConfig)
    """Its config.pbtxt as a whole, or the config that a client has given in its place."""

    @property
    def steps(self) -> Sequence[Step]:
        return tuple(self.policy.get("steps", ()))


class Version(NamedTuple):
    number: str
    source: ModelSource
    stamp: Stamp


@dataclass(frozen=True)
class Entry:
    name: str
    versions: Sequence[Version]
    """Those that its policy may choose from, the newest first."""
    configuration: Configuration
    excluded: Sequence[Version] = ()
    """Those that its policy leaves out, which a client may still pin."""


class Repository(Protocol):
    def scan(self) -> Mapping[str, Stamp]:
        """Each model, by name. It reads no weights."""

    def entry(self, name: str, override: str = "") -> Entry:
        """Of a model that the latest scan found. Raises an Error if its configuration is wrong.

        `override` is a client's config in JSON, which stands in for the config.pbtxt.
        """

    def read(self, version: Version) -> Mapping[str, Graph]: ...

    def reading(self, version: Version) -> contextlib.AbstractContextManager[None]:
        """Around the reading of all a version's files. Raises an Error if one of them is being written."""

    def trust(self, stamp: Stamp) -> None:
        """Takes these files to belong together, even if only some have changed since they were read."""

    def contains(self, stamp: Stamp) -> bool:
        """Whether these files really lie within it, wherever their links lead."""


def stamp_of(files: Iterable[Path]) -> Stamp:
    found = []
    for path in files:
        with contextlib.suppress(OSError, ValueError):  # a dead link, or a file that has just been removed
            status = path.stat()
            found.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return frozenset(found)
