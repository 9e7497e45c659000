"""What `make peers` installs."""

import sys
from importlib import metadata
from pathlib import Path

_VENV = Path(__file__).resolve().parents[2] / ".venv"
SHARED_PACKAGES = ("onnxruntime", "ai-edge-litert", "ray", "grpcio")


def perf_analyzer() -> Path:
    return _installed(_VENV / "perf_analyzer" / "run")


def environment(peer: str) -> Path:
    """Its folder, once it is known to have dinfer's versions of the engines."""
    folder = _installed(_VENV / "environments" / peer / "installed").parent
    for package in metadata.distributions(path=[str(site_packages(folder))]):
        name = package.name.replace("_", "-")
        if name in SHARED_PACKAGES and package.version != metadata.version(name):
            sys.exit(
                f"{peer} has {name} {package.version}, and dinfer {metadata.version(name)}: "
                f"run `make pins peers`."
            )
    return folder


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def _installed(path: Path) -> Path:
    if not path.exists():
        sys.exit(f"There is no {path}: run `make peers`.")
    return path
