"""What every contender is to the benchmark."""

from dataclasses import dataclass
from typing import Protocol

from contenders.models import Model

CONCURRENCY = 8
# Each of two instances can be given half of the requests. A larger batch would leave one of them idle.
MAX_BATCH = CONCURRENCY // 2


@dataclass(frozen=True)
class Window:
    requests_per_second: float
    median_ms: float
    cpu_ms: float
    """What all the contender's processes spent on a request."""


class Contender(Protocol):
    def prepare(self, model: Model) -> str:
        """Checks its answers and warms it up. Gives what it chose for the model, if it has a choice."""

    def throughput(self, model: Model, seconds: float) -> Window: ...

    def latency(self, model: Model, seconds: float) -> Window: ...

    def cpu_seconds(self) -> float: ...
