"""How a worker is to behave."""

from dataclasses import dataclass

from dinfer.errors import UsageError
from dinfer.runtime.wire.tls import Tls

DEFAULT_HANG_SECONDS = 300.0
DRAIN_SECONDS = 25.0  # Kubernetes allows a pod 30 by default
RENEWAL_SECONDS = 30.0  # how often a worker is told which of its plans are still in use


@dataclass(frozen=True)
class WorkerSettings:
    threads: int | None = None
    """Overrides what a coordinator asks for."""
    hang_seconds: float = DEFAULT_HANG_SECONDS
    """A run that lasts longer ends the worker's process, which is the only way to stop an engine."""
    allow_fault_injection: bool = False
    tls: Tls | None = None
    """It is always mutual."""
    standalone: bool = False
    """Whether it outlives the servers that use it, and so must notice by itself that one is gone."""

    def __post_init__(self) -> None:
        if not self.hang_seconds > 0:
            raise UsageError(f"The hang timeout must be more than 0 seconds, not {self.hang_seconds}.")
