"""Records the spans of a traced request. They ride along with its messages, and so end up at the driver."""

import contextlib
import logging
import time
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dinfer.backend import LayerTime, Workload
from dinfer.errors import brief
from dinfer.graph import Array
from dinfer.telemetry.spans import Span, SpanKind

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Trace:
    """What a message of a traced request carries."""

    source: str
    source_partition: int | None
    spans: list[Span]
    sent_ns: int = field(default_factory=time.time_ns)
    ways: Mapping[str, str] = field(default_factory=dict)
    """How each tensor travelled, if it came from another process."""

    def arrive(self, host: str, partition: int | None, request: int, tensors: Mapping[str, Array]) -> None:
        """Adds a span for the MemCopy of each tensor. Those of one message travel together."""
        now = time.time_ns()
        self.spans.extend(
            Span(
                "memcopy",
                name,
                host,
                partition,
                request,
                min(self.sent_ns, now),
                now,
                bytes=size_of(array),
                way=self.ways.get(name, "local"),
                source=self.source,
                source_partition=self.source_partition,
                sent_ns=self.sent_ns,
            )
            for name, array in tensors.items()
        )

    def pass_on(self, host: str, partition: int) -> "Trace":
        """The first message that leaves a partition takes all the spans, so that none arrives twice."""
        spans, self.spans = self.spans, []
        return Trace(host, partition, spans)


def size_of(value: Array) -> int:
    """ONNX's sequences and maps are not counted."""
    if not isinstance(value, np.ndarray):
        return 0
    return sum(map(len, value.flat)) if value.dtype.hasobject else value.nbytes


class LayerTimer:
    """Has a workload time its layers. If it cannot, the run goes on: that is no reason to fall back."""

    def __init__(self) -> None:
        self.layers: list[LayerTime] = []
        self.start_ns = self.end_ns = time.monotonic_ns()
        """Of the run itself, without what the engine's profiler did before and after."""

    def run(
        self, workload: Workload, inputs: Mapping[str, Array], state: MutableMapping[str, Any] | None
    ) -> Mapping[str, Array]:
        self.layers.clear()
        with contextlib.ExitStack() as stack:
            try:
                workload = stack.enter_context(workload.timed(inputs, self.layers.append))
            except Exception as error:
                logger.warning("Layers cannot be timed: %s", brief(error))
            self.start_ns = time.monotonic_ns()
            try:
                outputs = workload.run(inputs, None, state)
            finally:
                self.end_ns = time.monotonic_ns()
            try:
                stack.close()
            except Exception as error:
                logger.warning("Layers cannot be timed: %s", brief(error))
        return outputs


def spans_of_run(
    model: str,
    host: str,
    partition: int,
    request: int,
    times: tuple[int, int, int],
    timer: LayerTimer | None,
) -> list[Span]:
    """`times` are when the inputs were complete, when its turn came and when it ended, by `monotonic_ns`."""
    to_wall = time.time_ns() - time.monotonic_ns()

    def span(kind: SpanKind, start: int, end: int, name: str = model, op: str = "") -> Span:
        return Span(kind, name, host, partition, request, start + to_wall, end + to_wall, op)

    ready, start, end = times
    if timer is None:
        return [span("queue", ready, start), span("run", start, end)]
    return [
        span("queue", ready, start),
        span("profiler", start, timer.start_ns),
        span("run", timer.start_ns, timer.end_ns),
        *(span("layer", layer.start_ns, layer.end_ns, layer.name, layer.op) for layer in timer.layers),
        span("profiler", timer.end_ns, end),
    ]
