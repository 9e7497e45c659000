"""Tuned plans on disk. One that is damaged, or cannot be written, only costs a tuning."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dinfer.compiler.planner.saved import SavedPlan, read_plan
from dinfer.errors import Error
from dinfer.ir.graph import Graph
from dinfer.ir.tensorfiles import replace_files
from dinfer.measure.tuning.bench import Tensors
from dinfer.runtime.wire.arrays import to_buffer
from dinfer.runtime.wire.graphs import GraphEncoder

_MOST_KEPT = 512
_FAULTS = (Error, OSError, RuntimeError)  # the last is for a user with no home


class CachedPlan:
    def __init__(self, graph: Graph, samples: Sequence[Tensors], facts: Iterable[object]) -> None:
        """`facts` are all else that the result depends on. They count by their `repr`."""
        key = hashlib.sha256(GraphEncoder(digests=True).graph(graph).SerializeToString(deterministic=True))
        key.update(repr(list(facts)).encode(errors="replace"))
        for name, array in (entry for sample in samples for entry in sample.items() if entry[1] is not None):
            key.update(repr((name, array.shape)).encode(errors="replace"))
            key.update(to_buffer(array))
        self._name = f"{key.hexdigest()}.json"

    @property
    def _path(self) -> Path:
        if own := os.environ.get("DINFER_CACHE"):
            return Path(own, "plans", self._name)
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinfer", "plans", self._name)

    def read(self) -> SavedPlan | None:
        with contextlib.suppress(*_FAULTS):
            checksum = hashlib.sha256(self._path.read_bytes()).hexdigest()
            if self._path.with_suffix(".sha256").read_bytes() == checksum.encode():
                return read_plan(self._path)
        return None

    def write(self, saved: SavedPlan) -> None:
        text = saved.to_json().encode()
        checksum = hashlib.sha256(text).hexdigest().encode()
        with contextlib.suppress(*_FAULTS):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_files(
                {
                    self._path: lambda f: f.write(text),
                    self._path.with_suffix(".sha256"): lambda f: f.write(checksum),
                }
            )
            # Only what this wrote: the user may keep other things in a folder of that name.
            for old in sorted(self._path.parent.glob(f"{'[0-9a-f]' * 64}.sha256"), key=os.path.getmtime)[
                :-_MOST_KEPT
            ]:
                old.unlink()
                old.with_suffix(".json").unlink()
