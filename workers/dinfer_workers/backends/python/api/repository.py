"""What a model may ask about the repository."""

from typing import Any

from dinfer_workers.backends.python.api.context import context
from dinfer_workers.backends.python.api.errors import TritonModelException


def get_model_dir() -> str:
    return context.folder


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    if not (callers := context.callers()):
        raise TritonModelException("is_model_ready works only while the model has a request to answer.")
    return callers[0].is_model_ready(model_name, str(model_version))


def load_model(model_name: str, config: str = "", files: Any = None) -> None:
    """It has nothing to do for a model that is ready."""
    if config or files or not is_model_ready(model_name):
        raise TritonModelException(
            f"A Python model cannot load {model_name!r} on dinfer. Load it at the start, or from a client."
        )


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    raise TritonModelException(f"A Python model cannot unload {model_name!r} on dinfer. Use a client.")
