"""dinfer as users install it, away from the checkout."""

import os
import shutil
import site
import sys
import tarfile
import time
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

import dinfer
from dinfer.serving.coordinator.ray import portable
from tests.support.models import floats, onnx_file
from tests.support.processes import ROOT, run, running

CHAIN = "(float[n] x) => (float[n] y) { a = Add(x, x) y = Abs(a) }"
SPLIT = "-c", "mock,onnxruntime", "--keep-slivers"


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def path_without(folder, *programs):
    """A PATH with every other program."""
    folder.mkdir()
    for home in filter(os.path.isdir, os.get_exec_path()):
        for name in set(os.listdir(home)) - {*programs, *os.listdir(folder)}:
            (folder / name).symlink_to(Path(home, name))
    return {"PATH": str(folder)}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Settings under which cargo compiles nothing, and leaves the checkout's build alone.

    They name a copy of that build, which is dated later than any copy of the sources. cargo still
    checks that each source is there.
    """
    own = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "core" / "target")
    target, later = tmp_path_factory.mktemp("target"), time.time() + 3600
    shutil.copytree(own / "release", target / "release", ignore=shutil.ignore_patterns("incremental"))
    for path in target.rglob("*"):
        os.utime(path, (later, later))
    yield {"CARGO_TARGET_DIR": str(target)}
    rebuilt = [
        path.name for path in (target / "release" / "deps").iterdir() if path.stat().st_mtime < later - 1
    ]
    shutil.rmtree(target)
    assert rebuilt == [], "each build of the core adds minutes: run `make core` first"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, compiled):
    """It is built from the sdist, which lies beside it."""
    folder = tmp_path_factory.mktemp("dist")
    succeed("-m", "build", "--no-isolation", "--outdir", folder, ROOT, command=sys.executable, env=compiled)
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


def installed(tmp_path, source, env):
    """Gives the command."""
    target = tmp_path / "venv"
    venv.create(target, symlinks=True)
    python = target / "bin" / "python"
    # Dependencies are borrowed by path, which does not bring in the checkout's own editable install.
    packages = succeed("-c", "import site; print(site.getsitepackages()[0])", command=python).strip()
    with open(os.path.join(packages, "dependencies.pth"), "w") as file:
        file.write("\n".join(site.getsitepackages()))
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    succeed(*install, source, command=python, cwd=tmp_path, env=env)
    homes = succeed(
        "-c",
        "import dinfer._core as c, dinfer_workers as w; print(c.__file__, w.__file__)",
        command=python,
        cwd=tmp_path,
    )
    assert [home.startswith(str(target)) for home in homes.split()] == [True, True]
    return target / "bin" / "dinfer"


def test_a_copy_from_a_git_url_runs_a_model(tmp_path, compiled):
    arguments = "run", onnx_file(tmp_path, CHAIN), *SPLIT, "-d", "x.txt", "-w", "y.npy"
    (tmp_path / "x.txt").write_text("1 -2")
    command = installed(tmp_path, git_url(tmp_path / "source"), compiled)
    succeed(*arguments, command=command, cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tolist() == [2, 4]


def test_a_copy_from_a_wheel_serves_a_model_with_no_compiler(tmp_path, wheel):
    env = path_without(tmp_path / "bin", "cargo", "rustc", "rustup", "cc", "gcc")
    arguments = "serve", onnx_file(tmp_path, CHAIN), *SPLIT, "--replicas", 1, "--grpc-port", 0
    with (
        running(*arguments, command=installed(tmp_path, wheel, env), cwd=tmp_path, env=env) as server,
        dinfer.Client(server.address) as client,
    ):
        np.testing.assert_array_equal(client.infer("model", {"x": floats(5)})["y"], 2 * abs(floats(5)))


def test_the_wheel_is_for_this_platform_and_any_python_from_3_11(wheel):
    (tag,) = parse_wheel_filename(wheel.name)[3]
    assert (tag.interpreter, tag.abi, tag in set(sys_tags())) == ("cp311", "abi3", True)
    assert tag.platform != "any"


def test_the_wheel_has_the_files_that_a_cluster_compares_and_the_sdist_has_nothing_built(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packaged == set(dict(portable.source_files())) >= {portable.CORE, "dinfer/_core.sources"}
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        assert [name for name in archive.getnames() if name.endswith(".so") or "/target/" in name] == []


@pytest.mark.parametrize(
    ("program", "script", "advice"),
    [
        ("cargo", None, "has no working `cargo` on the PATH: install it from https://rustup.rs"),
        ("cargo", "echo rustup has no default toolchain >&2; exit 1", "has no working `cargo`"),
        ("cargo", "echo cargo 1.9.0", "or newer, but this machine has 1.9.0: install it from"),
        ("cc", None, "needs a C compiler"),
    ],
)
def test_one_sentence_says_what_to_do_without_a_compiler(tmp_path, program, script, advice):
    env = path_without(tmp_path / "bin", program)
    if script:
        (tmp_path / "bin" / program).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bin" / program).chmod(0o755)
    result = run(ROOT / "scripts" / "build_core.py", command=sys.executable, env=env)
    (sentence,) = result.stderr.splitlines()
    assert (result.returncode, advice in sentence) == (1, True)
