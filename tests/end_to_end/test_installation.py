"""dinfer as users install it, away from the checkout."""

import os
import shutil
import site
import sys
import venv

import numpy as np
import pytest

import dinfer
from tests.support.models import floats, onnx_file
from tests.support.processes import ROOT, run, running

CHAIN = "(float[n] x) => (float[n] y) { a = Add(x, x) y = Abs(a) }"
SPLIT = "-c", "mock,onnxruntime", "--keep-slivers"


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wheel(folder):
    succeed("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT, command=sys.executable)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository with the files that a commit of this checkout would hold."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a git checkout")
    for name in succeed(
        "ls-files", "-z", "--cached", "--others", "--exclude-standard", command="git", cwd=ROOT
    ).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        succeed(*arguments, command="git", cwd=folder)
    return f"git+file://{folder}"


def installed(tmp_path, source):
    """Gives the command."""
    (tmp_path / "source").mkdir()
    target = tmp_path / "venv"
    venv.create(target, symlinks=True)
    python = target / "bin" / "python"
    # Dependencies are borrowed by path, which does not bring in the checkout's own editable install.
    packages = succeed("-c", "import site; print(site.getsitepackages()[0])", command=python).strip()
    with open(os.path.join(packages, "dependencies.pth"), "w") as file:
        file.write("\n".join(site.getsitepackages()))
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    succeed(*install, source(tmp_path / "source"), command=python, cwd=tmp_path)
    homes = succeed(
        "-c",
        "import dinfer, dinfer_workers as w; print(dinfer.__file__, w.__file__)",
        command=python,
        cwd=tmp_path,
    )
    assert [home.startswith(str(target)) for home in homes.split()] == [True, True]
    return target / "bin" / "dinfer"


def test_a_copy_from_a_git_url_runs_a_model(tmp_path):
    arguments = "run", onnx_file(tmp_path, CHAIN), *SPLIT, "-d", "x.txt", "-w", "y.npy"
    (tmp_path / "x.txt").write_text("1 -2")
    succeed(*arguments, command=installed(tmp_path, git_url), cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tolist() == [2, 4]


def test_a_copy_from_a_wheel_serves_a_model(tmp_path):
    arguments = "serve", onnx_file(tmp_path, CHAIN), *SPLIT, "--replicas", 1, "--grpc-port", 0
    with (
        running(*arguments, command=installed(tmp_path, wheel), cwd=tmp_path) as server,
        dinfer.Client(server.address) as client,
    ):
        np.testing.assert_array_equal(client.infer("model", {"x": floats(5)})["y"], 2 * abs(floats(5)))
