"""The reference backend: plain NumPy, the last fallback and the judge of the other backends."""

from dinfer_workers.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
