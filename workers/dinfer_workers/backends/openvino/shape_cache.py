"""Compilations of their own for the shapes that keep coming, such as a batcher's few sizes.

One compilation for free shapes serves them all, but it prepares its kernels again at every change of shape.
"""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dinfer.ir.graph import Shape
from dinfer_workers.backends.openvino import engine
from dinfer_workers.backends.openvino.engine import Executable

RUNS_BEFORE_COMPILING = 8
MOST_ENTRIES = 8
_MOST_WEIGHT_BYTES = 64 << 20  # each has its own copy of the weights
_MOST_SHAPES_COUNTED = 1024

_compiler = ThreadPoolExecutor(1, "dinfer-openvino")  # so that no request waits for it


class ShapeCache:
    def __init__(self, model: Any, weight_bytes: int, threads: int) -> None:
        self._model, self._threads = model, threads
        self._room = min(MOST_ENTRIES, _MOST_WEIGHT_BYTES // max(weight_bytes, 1))
        self._runs: Counter[tuple[Shape, ...]] = Counter()
        self._compiled: dict[tuple[Shape, ...], Future[Executable]] = {}

    def find(self, shapes: tuple[Shape, ...]) -> Executable | None:
        """Counts a run of these shapes, which the model is known to take."""
        if compiled := self._compiled.get(shapes):
            return compiled.result() if compiled.done() and not compiled.exception() else None
        if len(self._compiled) < self._room:
            if len(self._runs) >= _MOST_SHAPES_COUNTED:
                self._runs.clear()
            self._runs[shapes] += 1
            if self._runs[shapes] >= RUNS_BEFORE_COMPILING:
                shaped, threads = engine.with_shapes(self._model, shapes), self._threads
                self._compiled[shapes] = _compiler.submit(
                    lambda: Executable(engine.compile_model(shaped, threads))
                )
        return None
