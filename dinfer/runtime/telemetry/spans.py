"""What happened where and when, as plain data."""

from typing import Literal, NamedTuple

SpanKind = Literal["request", "queue", "run", "layer", "memcopy", "profiler"]
"""`profiler` is what an engine spent, before and after a run, on timing its layers."""


class Span(NamedTuple):
    kind: SpanKind
    name: str
    """A layer's or a tensor's, and otherwise the model's."""
    host: str
    """The id of the host or driver that recorded it."""
    partition: int | None
    """None at the driver."""
    request: int
    """The request's number at its driver."""
    start_ns: int
    """Since 1970 on the host's clock, as is the end."""
    end_ns: int
    op: str = ""
    """Of a layer."""
    bytes: int = 0
    """Of a MemCopy, as are the rest. The model's inputs and outputs count too, to and from the driver."""
    way: str = ""
    """`local`, `inline`, `shared_memory` or `stream`."""
    source: str = ""
    source_partition: int | None = None
    sent_ns: int = 0
    """On the source's clock. The span starts then, unless the clocks differ so that it has ended by then."""

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns
