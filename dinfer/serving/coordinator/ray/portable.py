"""Code for nodes that may lack dinfer. It travels by value, so its own imports are the standard library's."""

import hashlib
import importlib.metadata
import importlib.util
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

CORE = "dinfer/_core.abi3.so"

_PACKAGES = ("dinfer", "dinfer_workers")
_SENDERS_PROCESSOR = platform.machine()  # its value travels with the code


def source_files() -> Iterator[tuple[str, Path]]:
    """Those of the dinfer that this process would import, each with its name in a wheel."""
    for package in _PACKAGES:
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            folder = Path(spec.origin).parent
            for path in sorted(folder.rglob("*")):
                if path.is_file() and "__pycache__" not in path.parts:
                    yield path.relative_to(folder.parent).as_posix(), path


def source_digest() -> str:
    """`_core.sources` stands for the core, so a node that has built its own from those keeps it."""
    digest = hashlib.sha256()
    for name, path in source_files():
        if name != CORE:
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def inventory(distributions: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The digest of this node's dinfer, and the versions of those that it has."""
    versions: dict[str, str] = {}
    for name in distributions:
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    return source_digest(), versions


def examine(choice: tuple[str, str, dict[str, Any]] | None) -> tuple[dict[str, float], int] | str:
    """A backend's resources and concurrency, or why it cannot run here. With none, this is for a gateway."""
    try:
        if fault := _fault_of_core():
            return f"It cannot load dinfer's compiled core, so install this version of dinfer on it: {fault}"

        from dinfer.backend.registry import BackendChoice, load_class
        from dinfer.errors import UsageError

        importlib.import_module("dinfer_workers.worker" if choice else "dinfer.serving.gateway.server")
        if choice is None:
            return {}, 1
        backend = load_class(choice[1])
        BackendChoice(*choice).interpreter()  # its environment may be only on other nodes
        try:
            if not backend.resources:  # or it would look for a device that Ray has not given it
                BackendChoice(*choice).create()
        except UsageError:  # a wrong option is no fault of the node
            pass
        return dict(backend.resources), backend.concurrency
    except Exception as error:
        return str(error) or type(error).__name__


def _fault_of_core() -> str:
    try:
        importlib.import_module("dinfer._core")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        if platform.machine() != _SENDERS_PROCESSOR:  # of this, the loader says that there is no such file
            return f"the core is built for {_SENDERS_PROCESSOR}, and the node is {platform.machine()}"
        return str(error).replace(str(error.path), CORE)
    return ""


class NameLock:
    """An actor that lives for as long as its coordinator does. No second one can have its name."""

    def __init__(self) -> None:
        self._revoked = False

    def revoke(self) -> None:
        self._revoked = True

    def is_revoked(self) -> bool:
        return self._revoked
