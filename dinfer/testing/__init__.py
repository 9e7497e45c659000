"""Tools for testing backends. Everything in `__all__` is public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dinfer.runtime.faults.proxy import FaultyBackend, inject
    from dinfer.runtime.faults.rules import Faults
    from dinfer.testing.layers.suite import LayerTests
    from dinfer.testing.remote import RemoteFaults

__all__ = ["Faults", "FaultyBackend", "LayerTests", "RemoteFaults", "inject"]

# Imported at first use, since only the layer tests need pytest.
_HOMES = {
    "Faults": "dinfer.runtime.faults.rules",
    "FaultyBackend": "dinfer.runtime.faults.proxy",
    "LayerTests": "dinfer.testing.layers.suite",
    "RemoteFaults": "dinfer.testing.remote",
    "inject": "dinfer.runtime.faults.proxy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dinfer.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
