"""Builds `core/` as dinfer/_core.abi3.so. It needs only the standard library, so it can run beside pip.

With `--check`, it only says whether the compilers are there.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "core"


def check_compilers() -> None:
    needed = tomllib.loads((CORE / "Cargo.toml").read_text())["package"]["rust-version"]
    found = _rust_version()
    if not found or _numbers(found) < _numbers(needed):
        has = f"has {found}" if found else "has no working `cargo` on the PATH"
        sys.exit(
            f"Building dinfer needs Rust {needed} or newer, but this machine {has}: "
            "install it from https://rustup.rs and try again."
        )
    if not shutil.which("cc"):
        sys.exit(
            "Building dinfer needs a C compiler, but this machine has no `cc` on the PATH: "
            "install one, such as Debian's build-essential, and try again."
        )


def build() -> list[str]:
    """Gives the names of the files that it puts in the package."""
    check_compilers()
    digest = _digest_of_sources()
    target = Path(os.environ.get("CARGO_TARGET_DIR") or CORE / "target").resolve()
    # For the stable ABI, PyO3 needs no interpreter. So another Python does not cause another build.
    settings = {"PYO3_NO_PYTHON": "1", "PYO3_BUILD_EXTENSION_MODULE": "1", "CARGO_TARGET_DIR": str(target)}
    # Beside the library that tests link to, cargo would skip link-time optimization.
    command = "cargo rustc --quiet --locked --release --features python --lib --crate-type cdylib".split()
    if subprocess.run(command, cwd=CORE, env=os.environ | settings).returncode:
        sys.exit("dinfer's core could not be built; cargo says why above.")
    files = {
        "dinfer/_core.abi3.so": (target / "release" / "libdinfer_core.so").read_bytes(),
        "dinfer/_core.sources": digest.encode(),
    }
    for name, content in files.items():
        _replace(ROOT / name, content)
    return list(files)


def _rust_version() -> str:
    if not shutil.which("cargo"):
        return ""
    said = subprocess.run(["cargo", "--version"], cwd=CORE, capture_output=True, text=True).stdout
    return found[0] if (found := re.search(r"\d+\.\d+\.\d+", said)) else ""


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _digest_of_sources() -> str:
    """By this, a cluster knows builds for other processors or by other compilers to be the same dinfer."""
    digest = hashlib.sha256()
    for pattern in ("core/Cargo.toml", "core/Cargo.lock", "core/*.rs", "core/src/**/*.rs", "protos/*.proto"):
        for path in sorted(ROOT.glob(pattern)):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _replace(path: Path, content: bytes) -> None:
    """A running process has the old module mapped, so that must not be overwritten."""
    if not path.exists() or path.read_bytes() != content:
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check_compilers()
    else:
        build()
