"""OpenVINO's package, imported without its telemetry."""

import importlib
import sys
from typing import Any

from dinfer.backend import BackendError

# The package imports its model converter, which then posts a usage event and writes a client id under
# ~/intel unless the user has opted out. The runtime reports nothing, and the package does without the
# converter if it cannot be imported.
_CONVERTER = "openvino.tools.ovc"


def _import_runtime() -> Any:
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    modules: dict[str, Any] = sys.modules
    modules[_CONVERTER] = None
    try:
        package: Any = importlib.import_module("openvino")
    except ModuleNotFoundError as error:
        raise BackendError(f"{error}. Try `pip install 'dinfer[openvino]'`.") from None
    finally:
        del modules[_CONVERTER]
    package.convert_model = _convert_model
    return package


def _convert_model(*arguments: Any, **keywords: Any) -> Any:
    """For a program that uses both dinfer and the converter."""
    return importlib.import_module(_CONVERTER).convert_model(*arguments, **keywords)


ov = _import_runtime()
