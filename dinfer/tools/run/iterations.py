"""Timed runs of a model, one after another or several at once."""

import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from dinfer.ir.graph import Array

Tensors = Mapping[str, Array]
Run = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Iteration:
    number: int
    input_set: int
    outputs: Tensors
    start: float
    end: float

    @property
    def ms(self) -> float:
        return (self.end - self.start) * 1000


def iterate(lanes: Sequence[Run], sets: Sequence[Tensors], count: int) -> Generator[Iteration, None, None]:
    """In order, with one run at a time on each lane. Iteration k takes set k modulo their number."""
    free: SimpleQueue[Run] = SimpleQueue()
    for lane in lanes:
        free.put(lane)

    def timed(number: int) -> Iteration:
        run, input_set = free.get(), number % len(sets)
        try:
            start = time.perf_counter()
            outputs = run(sets[input_set])
            return Iteration(number, input_set, outputs, start, time.perf_counter())
        finally:
            free.put(run)

    if len(lanes) == 1:
        yield from map(timed, range(count))
        return
    pool, ahead = ThreadPoolExecutor(len(lanes)), deque[Future[Iteration]]()
    try:
        for number in range(count):
            ahead.append(pool.submit(timed, number))
            if len(ahead) > 2 * len(lanes):  # enough to keep the lanes busy, and few outputs in memory
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Timings:
    def __init__(self) -> None:
        self.ms: list[float] = []
        self._spans: list[tuple[float, float]] = []

    def add(self, iteration: Iteration) -> None:
        self.ms.append(iteration.ms)
        self._spans.append((iteration.start, iteration.end))

    def latency(self) -> dict[str, float]:
        """Each percentile is a time that was measured: the least with that share at or under it."""
        ranks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
        found = np.percentile(self.ms, list(ranks.values()), method="inverted_cdf").tolist()
        return {**dict(zip(ranks, found, strict=True)), "mean": float(np.mean(self.ms))}

    def per_second(self) -> float:
        """Over the time in which some run was under way, so that printing does not count."""
        busy = reached = 0.0
        for start, end in sorted(self._spans):
            busy += max(end - max(start, reached), 0)
            reached = max(reached, end)
        return len(self.ms) / busy
