"""How a worker is to behave."""

from dataclasses import dataclass

from dinfer.ir.dialects.python import PYTHON
from dinfer.options.server import WorkerOptions
from dinfer.runtime.wire.tls import Tls

DRAIN_SECONDS = 25.0  # Kubernetes allows a pod 30 by default
FINALIZE_SECONDS = 20.0  # for a Python model's `finalize`


def seconds_to_finalize(kind: str) -> float:
    """What a worker of this backend may need to stop, beyond the usual."""
    return FINALIZE_SECONDS if kind == PYTHON else 0


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(WorkerOptions):
    """The hang timeout ends the worker's process, since that is the only way to stop an engine."""

    threads: int | None = None
    """Overrides what a coordinator asks for."""
    tls: Tls | None = None
    """It is always mutual."""
    standalone: bool = False
    """Whether it outlives the servers that use it, and so must notice by itself that one is gone."""
