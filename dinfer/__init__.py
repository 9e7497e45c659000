"""dinfer: a distributed inference runtime for ONNX and TFLite models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dinfer.client import AsyncClient, Client
    from dinfer.compiler.network import Network
    from dinfer.errors import Error
    from dinfer.loading import load
    from dinfer.runtime.model import Model
    from dinfer.runtime.wire.tls import Tls
    from dinfer.serving.coordinator.server import Server
    from dinfer.serving.serve import serve

__all__ = ["AsyncClient", "Client", "Error", "Model", "Network", "Server", "Tls", "load", "serve"]

# Imported at first use, so that a client never pays for Ray or an engine.
_HOMES = {
    "AsyncClient": "dinfer.client",
    "Client": "dinfer.client",
    "Error": "dinfer.errors",
    "Model": "dinfer.runtime.model",
    "Network": "dinfer.compiler.network",
    "Server": "dinfer.serving.coordinator.server",
    "Tls": "dinfer.runtime.wire.tls",
    "load": "dinfer.loading",
    "serve": "dinfer.serving.serve",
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
