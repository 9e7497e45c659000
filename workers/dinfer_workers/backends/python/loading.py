"""Imports a model's script into this process, and initializes it."""

import importlib.util
import json
import os
import socket
import sys
import sysconfig
from pathlib import Path, PurePosixPath
from typing import Any

from dinfer.errors import BackendError
from dinfer_workers.backends.python import api
from dinfer_workers.backends.python.api.log import logger
from dinfer_workers.backends.python.folder import Model

_CLASS = "TritonPythonModel"
_API_FOLDER = str(Path(__file__).with_name("path"))
_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


def load(model: Model) -> tuple[Any, dict[str, Any]]:
    """The model's object, and its configuration as it has completed it."""
    step = f"the import of {model.script}"
    try:
        model_class = getattr(_import(model), _CLASS, None)
        if not hasattr(model_class, "execute"):
            raise _Unfit(f"{model.script} of {model.name!r} needs a class {_CLASS} with a method `execute`.")
        step = "auto_complete_config"
        config = _completed(model_class, model)
        step = f"{_CLASS}()"
        loaded = model_class()  # type: ignore[misc]
        step = "initialize"
        if hasattr(loaded, "initialize"):
            loaded.initialize(_arguments(model, config))
    except _Unfit as problem:
        raise BackendError(str(problem)) from None
    except BaseException as problem:
        logger.exception("It failed in %s.", step)
        if isinstance(problem, ModuleNotFoundError) and problem.name:
            raise BackendError(
                f"The Python model {model.name!r} imports {problem.name!r}, which {sys.executable} on "
                f"{socket.gethostname()} lacks. Install its package there, or name another environment "
                "in the model's dinfer.yaml."
            ) from None
        raise BackendError(
            f"The Python model {model.name!r} failed in {step}: {described(problem)}"
        ) from None
    return loaded, config


def described(problem: BaseException) -> str:
    return f"{type(problem).__name__}: {problem}".removesuffix(": ")


class _Unfit(Exception):
    """The script does not keep to the interface."""


def _import(model: Model) -> Any:
    """As `1.model`, with its version's folder and its own on the path. Triton does the same."""
    # Ray has put the server's working folder first, where a utils.py would hide the model's.
    library, given = sysconfig.get_path("stdlib"), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    ahead = sys.path[: sys.path.index(library)] if library in sys.path else []
    last = [entry for entry in ahead if not entry or entry not in given]
    own = [os.path.join(model.folder, model.version), model.folder]
    sys.path[:] = [_API_FOLDER, *(entry for entry in sys.path if entry not in last), *own, *last]
    importlib.import_module("triton_python_backend_utils")

    sys.argv = [os.path.join(model.folder, model.script)]  # some scripts parse it, for their defaults
    script = PurePosixPath(model.script)
    name = ".".join((*script.parent.parts, script.stem.replace(".", "_")))
    spec = importlib.util.spec_from_file_location(name, Path(model.folder, script))
    if spec is None or spec.loader is None:
        raise _Unfit(f"The script of {model.name!r} must be a .py file, not {model.script}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _completed(model_class: Any, model: Model) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config)
    if not hasattr(model_class, "auto_complete_config"):
        return config
    completed = model_class.auto_complete_config(api.ModelConfig(model.config))
    if not isinstance(completed, api.ModelConfig):
        raise _Unfit(
            f"auto_complete_config of {model.name!r} must return a ModelConfig, "
            f"not {type(completed).__name__}."
        )
    changes = json.loads(json.dumps(completed.as_dict()))
    return config | {key: changes[key] for key in _COMPLETED if key in changes}


def _arguments(model: Model, config: dict[str, Any]) -> dict[str, str]:
    kind = (config.get("instance_group") or [{}])[0].get("kind", "")
    return {
        "model_config": json.dumps(config),
        "model_instance_kind": {"KIND_GPU": "GPU", "KIND_MODEL": "MODEL"}.get(kind, "CPU"),
        "model_instance_name": f"{model.name}_0_0",
        "model_instance_device_id": "0",  # Ray shows a worker only its own GPU
        "model_repository": model.folder,
        "model_version": model.version,
        "model_name": model.name,
    }
