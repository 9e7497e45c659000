"""dinfer: a distributed inference runtime for ONNX and TFLite models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dinfer.client import AsyncClient, Client
    from dinfer.coordinator.server import Server, serve
    from dinfer.errors import Error
    from dinfer.loading import load
    from dinfer.network import Network
    from dinfer.runtime.model import Model
    from dinfer.wire.tls import Tls

__all__ = ["AsyncClient", "Client", "Error", "Model", "Network", "Server", "Tls", "load", "serve"]

# Imported at first use, so that a client never pays for Ray or an engine.
_HOMES = {
    "AsyncClient": "dinfer.client",
    "Client": "dinfer.client",
    "Error": "dinfer.errors",
    "Model": "dinfer.runtime.model",
    "Network": "dinfer.network",
    "Server": "dinfer.coordinator.server",
    "Tls": "dinfer.wire.tls",
    "load": "dinfer.loading",
    "serve": "dinfer.coordinator.server",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("dinfer")
    if name not in _HOMES:
        raise AttributeError(f"module 'dinfer' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
