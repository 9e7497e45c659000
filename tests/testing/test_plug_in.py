"""The example backend, installed as its users would install it."""

import json
import re
import shutil
import sys

import numpy as np
import pytest

import dinfer
from tests.support.models import floats, onnx_file
from tests.support.processes import ROOT, run, running


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plug_in")
    shutil.copytree(ROOT / "examples" / "elementwise_backend", folder / "source")
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target"]
    result = run(*install, folder / "site", folder / "source", command=sys.executable)
    assert result.returncode == 0, result.stderr
    (folder / "source" / "dinfer_elementwise.py").unlink()  # so that only the installed copy can be found
    return folder


def with_plug_in(project):
    return {"env": {"PYTHONPATH": str(project / "site")}, "cwd": project}


def mixed_network():
    net = dinfer.Network(name="mixed")
    x = net.input("x", ["batch", 4])
    net.output(net.tanh(net.abs(net.multiply(net.add(x, 1), x))), "y")
    return net


def test_it_passes_the_layer_tests(project):
    result = run("-m", "pytest", "-q", "source", command=sys.executable, **with_plug_in(project))
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 2 * 2 * 8  # dialects, tests, layers


def test_it_takes_its_share_of_a_plan(project):
    mixed_network().save(project / "mixed.onnx")
    result = run(
        "plan",
        "mixed.onnx",
        "-c",
        "elementwise,onnxruntime",
        "--keep-slivers",
        "--json",
        **with_plug_in(project),
    )
    partitions = json.loads(result.stdout)["partitions"]
    assert [partition["backend"] for partition in partitions] == ["elementwise", "onnxruntime", "elementwise"]
    assert partitions[1]["layers"][-1]["refusals"] == {"elementwise": "it has no kernel for this operator"}


def test_it_tells_an_unknown_rank_from_one_that_is_too_high(project, tmp_path):
    text = """(float[4] x, int64[n] sizes) => (float y) {
        a = Reshape(x, sizes) b = Relu(a) y = ReduceSum<keepdims = 0>(b) }"""
    flags = "-c", "elementwise,onnxruntime", "--tune-seconds", 0
    result = run("plan", onnx_file(tmp_path, text), *flags, **with_plug_in(project))
    assert "it must know how many dimensions" in result.stdout, result.stdout + result.stderr


def test_it_serves_from_a_worker_though_it_is_not_installed_here(project, ray_address):
    with (
        running("worker", "-c", "elementwise", "--listen", "127.0.0.1:0", **with_plug_in(project)) as worker,
        dinfer.serve(mixed_network(), remote=worker.address, replicas=1, keep_slivers=True) as server,
        dinfer.Client(server.address) as client,
    ):
        backends = [partition.backend for partition in server.plans["mixed"].partitions]
        assert backends == ["elementwise", "onnxruntime", "elementwise"]
        x = floats(3, 4)
        np.testing.assert_allclose(client.infer("mixed", {"x": x})["y"], np.tanh(abs((x + 1) * x)), atol=1e-6)
