"""A pretend accelerator: it takes only some operators, and gives right answers at a chosen speed."""

from dinfer_workers.backends.mock.backend import MockBackend

__all__ = ["MockBackend"]
