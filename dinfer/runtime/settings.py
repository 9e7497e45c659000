"""How a worker is to behave."""

from dataclasses import dataclass

from dinfer.options.server import WorkerOptions
from dinfer.runtime.wire.tls import Tls

DRAIN_SECONDS = 25.0  # Kubernetes allows a pod 30 by default
RENEWAL_SECONDS = 30.0  # how often a worker is told which of its plans are still in use


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(WorkerOptions):
    """The hang timeout ends the worker's process, since that is the only way to stop an engine."""

    threads: int | None = None
    """Overrides what a coordinator asks for."""
    tls: Tls | None = None
    """It is always mutual."""
    standalone: bool = False
    """Whether it outlives the servers that use it, and so must notice by itself that one is gone."""
