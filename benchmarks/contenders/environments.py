"""What `make peers` and `make genai` install."""

import sys
from importlib import metadata
from pathlib import Path

_VENV = Path(__file__).resolve().parents[2] / ".venv"
SHARED_PACKAGES = ("onnxruntime", "ai-edge-litert", "ray", "grpcio")


def perf_analyzer() -> Path:
    return _installed(_VENV / "perf_analyzer" / "run", "peers")


def environment(peer: str, target: str = "peers") -> Path:
    """Its folder, once it is known to have dinfer's versions of the engines."""
    folder = _installed(_VENV / "environments" / peer / "installed", target).parent
    for package in metadata.distributions(path=[str(site_packages(folder))]):
        name = package.name.replace("_", "-")
        if name in SHARED_PACKAGES and package.version != metadata.version(name):
            sys.exit(
                f"{peer} has {name} {package.version}, and dinfer {metadata.version(name)}: "
                f"run `make pins {target}`."
            )
    return folder


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def _installed(path: Path, target: str) -> Path:
    if not path.exists():
        sys.exit(f"There is no {path}: run `make {target}`.")
    return path
