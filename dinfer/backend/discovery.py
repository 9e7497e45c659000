"""A backend finds its device before it does any work.

The planner asks only one instance for its device. Replicas, replacements and fallbacks are others, and a
backend may load its driver or open its device in `device()`.
"""

from dinfer.backend.interface import Backend, Workload
from dinfer.ir.graph import Graph


def discovered(backend: Backend) -> Backend:
    """The backend, once its `device()` has succeeded."""
    if not backend._has_found_device:
        backend.device()
        backend._has_found_device = True
    return backend


def compile_on(backend: Backend, subgraph: Graph, threads: int = 1) -> Workload:
    """Every compilation goes through here."""
    discovered(backend).threads = threads
    return backend.compile(subgraph)
