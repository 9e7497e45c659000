"""Lowers a subgraph to TOSA, and runs that in Arm's reference model."""

from dinfer_workers.backends.tosa.backend import TosaBackend

__all__ = ["TosaBackend"]
