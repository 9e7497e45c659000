"""Builds `core/` as dinfer/_core.abi3.so. It needs only the standard library, so it can run beside pip."""

import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULE = ROOT / "dinfer" / "_core.abi3.so"
COMPILERS = {
    "cargo": "install Rust 1.88 or newer, from https://rustup.rs or your distribution",
    "cc": "install a C compiler, such as Debian's build-essential",
}


def build() -> Path:
    for program, advice in COMPILERS.items():
        if not shutil.which(program):
            sys.exit(f"dinfer's core needs `{program}` to be built: {advice}, and try again.")
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "core" / "target"))
    # For the stable ABI, PyO3 needs no interpreter. So another Python does not cause another build.
    settings = {"PYO3_NO_PYTHON": "1", "PYO3_BUILD_EXTENSION_MODULE": "1", "CARGO_TARGET_DIR": str(target)}
    command = ["cargo", "build", "--quiet", "--locked", "--release", "--features", "python"]
    if subprocess.run(command, cwd=ROOT / "core", env=os.environ | settings).returncode:
        sys.exit("dinfer's core could not be built; cargo says why above.")
    built = target / "release" / "libdinfer_core.so"
    if not MODULE.exists() or not filecmp.cmp(built, MODULE, shallow=False):
        # A running process has the old file mapped, so that is replaced and not overwritten.
        Path(shutil.copy(built, MODULE.with_name(f".core-{os.getpid()}"))).replace(MODULE)
    return MODULE


if __name__ == "__main__":
    build()
