"""Finds the Python environment that a backend names for its workers."""

import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from dinfer.backend.interface import Backend
from dinfer.errors import BackendError

started_in: set[str] = set()
"""The environment in which this process was started as a worker, and where it so has to look no further."""


def interpreter_for(backend: type[Backend]) -> str | None:
    """The Python that has to run this backend, or None if it runs in this process."""
    return interpreter_of(
        backend.environment, backend.requires, "In a checkout, run `make install`. Elsewhere, run"
    )


def interpreter_of(name: str, requires: Sequence[str] = (), advice: str = "Run") -> str | None:
    """That of the environment with this name, or None if this process will do."""
    if not name:
        return None
    missing = ", ".join(module for module in requires if not _is_installed(module))
    if name in started_in:
        if missing:
            raise BackendError(f"The environment {name!r}, of {sys.executable}, lacks {missing}.")
        return None
    variable = "DINFER_PYTHON_" + re.sub(r"\W", "_", name).upper()
    if given := os.environ.get(variable):
        if not (os.path.isfile(given) and os.access(given, os.X_OK)):
            raise BackendError(f"{variable} is {given!r}; expected the path of a Python interpreter.")
        return given
    if requires and not missing:
        return None
    folder = Path(sys.prefix, "environments", name)
    if not (python := folder / "bin" / "python").exists():
        raise BackendError(
            f"Its Python environment, {name!r}, is missing. "
            f"{advice} `python -m venv {shlex.quote(str(folder))}` and install dinfer there with "
            f"{missing or 'the packages that it needs'}, or set {variable} to a Python that has them."
        )
    return str(python)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of the package that holds it
        return False
