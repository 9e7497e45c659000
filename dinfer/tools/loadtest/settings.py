"""What a load test does."""

from dataclasses import dataclass

_MOMENTS_IN_A_STEP, _SHORTEST_MOMENT_SECONDS = 60, 0.1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that two runs must have in common for their reports to merge."""

    url: str
    model: str
    model_version: str
    inputs: tuple[str, ...]
    """Each input's name, type and shape, in words."""
    checked: bool
    mode: str
    """`closed`: a level is the requests under way. `constant` or `poisson`: those sent a second."""
    levels: tuple[float, ...]
    """One for each step of a sweep."""
    duration: float
    warmup: float
    timeout: float

    @property
    def is_open_loop(self) -> bool:
        return self.mode != "closed"

    @property
    def level_name(self) -> str:
        return "rate" if self.is_open_loop else "concurrency"

    @property
    def moment_seconds(self) -> float:
        """The timeline's grain. It grows with the duration, so a soak takes no more memory than a minute."""
        return max(self.duration / _MOMENTS_IN_A_STEP, _SHORTEST_MOMENT_SECONDS)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What the generator may use."""

    processes: int
    connections: int
    """From each process to each of the server's addresses."""
    max_outstanding: int
    """In an open loop, over all the processes."""
