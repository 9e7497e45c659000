"""What is sent to a node that has only libraries. A process that sees no other dinfer stands in for one."""

import io
import os
import pickle
import re
import site
import subprocess
import sys
import zipfile

import pytest
import ray.cloudpickle

from dinfer.serving.coordinator.ray import portable, shipping

MOCK = ("mock", "mock", {})
CANNOT = "It cannot load dinfer's compiled core, so install this version of dinfer on it: "
NODE = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); pickle.dump(f(x), sys.stdout.buffer)"


@pytest.fixture
def sent(tmp_path):
    zipfile.ZipFile(io.BytesIO(shipping._package())).extractall(tmp_path)
    return tmp_path


def run_on(folder, function, argument):
    """Under -S no .pth file is read, and so the checkout is not found."""
    return pickle.loads(
        subprocess.check_output(
            [sys.executable, "-S", "-c", NODE],
            input=ray.cloudpickle.dumps((function, argument)),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())},
        )
    )


def build_for_another_processor(folder):
    core = (folder / portable.CORE).read_bytes()
    (folder / portable.CORE).write_bytes(core[:18] + (243).to_bytes(2, "little") + core[20:])  # e_machine


def test_a_node_runs_a_backend_with_what_it_is_sent(sent):
    resources, concurrency = portable.examine(MOCK)
    assert run_on(sent, portable.examine, MOCK) == (resources, concurrency)


def test_a_node_with_another_processor_says_so(sent, monkeypatch):
    build_for_another_processor(sent)
    monkeypatch.setattr(portable, "_SENDERS_PROCESSOR", "riscv64")
    reason = f"the core is built for riscv64, and the node is {os.uname().machine}"
    assert run_on(sent, portable.examine, MOCK) == CANNOT + reason


def test_a_node_whose_glibc_is_too_old_says_so(sent):
    core = sent / portable.CORE
    core.write_bytes(core.read_bytes().replace(b"GLIBC_2.", b"GLIBC_9."))
    reason = r".*version `GLIBC_9[\d.]+' not found \(required by dinfer/_core.abi3.so\)"
    assert re.fullmatch(CANNOT + reason, run_on(sent, portable.examine, None))


def test_a_node_keeps_its_own_build_of_the_same_sources_and_of_no_others(sent):
    def needs():
        return shipping.environments_for(*run_on(sent, portable.inventory, shipping.distributions()), "", {})

    build_for_another_processor(sent)
    assert needs() == [{}]
    (sent / "dinfer" / "_core.sources").write_text("of another core")
    assert "py_modules" in needs()[0]
