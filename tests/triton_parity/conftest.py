"""The real Triton and dinfer, on one repository."""

import compileall
import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc as by_grpc
import tritonclient.http as by_http

import dinfer
from benchmarks.contenders import tritonserver
from benchmarks.contenders.environments import environment
from benchmarks.contenders.processes import LOOPBACK, free_port
from tests.support.pipelines import add_ensemble
from tests.support.triton import add_model
from tests.triton_parity.ensembles import ALL, SOUND
from tests.triton_parity.servers import Server

# An ensemble brings its steps' models with it.
AT_THE_START = ["echo", "caller", *SOUND]
RUNNING_SUM = """
    (float[n, 2] x, float[n, 2] before, float[n, 1] END) => (float[n, 2] y, float[n, 2] after) {
        after = Add(x, before)
        y = Mul(after, END)
    }"""
STATE = """state {
    input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 2
    initial_state { name: "zeros" data_type: TYPE_FP32 dims: 2 zero_data: true }
}"""


@pytest.fixture(scope="module")
def real_triton():
    try:
        environment("triton")
    except SystemExit as reason:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"no Triton: {reason}")


@pytest.fixture(scope="module")
def servers(real_triton, ray_address, tmp_path_factory):
    """Triton, and then dinfer."""
    theirs, ours = (_repository(tmp_path_factory.mktemp(name)) for name in ("triton", "dinfer"))
    _keep_the_sum_as_state(ours)
    flags = "--model-control-mode=explicit", *(f"--load-model={name}" for name in AT_THE_START)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        port = free_port()
        triton = pool.submit(stack.enter_context, tritonserver.serving(theirs, *flags, http_port=port))
        settings = {"replicas": 1, "allow_model_control": True, "load_model": AT_THE_START}
        server = stack.enter_context(dinfer.serve(ours, **settings))
        yield Server(triton.result()[1], f"{LOOPBACK}:{port}"), Server(server.address, server.http_address)


@pytest.fixture
def agreed(servers):
    """Gives the outcome of `ask(server)`, which must be the same for both."""

    def compare(ask):
        from_triton, from_dinfer = map(ask, servers)
        assert from_dinfer == from_triton
        return from_triton

    return compare


@pytest.fixture(params=[by_grpc, by_http], ids=["grpc", "http"])
def api(request):
    return request.param


@pytest.fixture
def infer(agreed, api):
    return lambda *arguments, **options: agreed(lambda server: server.infer(api, *arguments, **options))


def _repository(folder):
    shutil.copytree(Path(__file__).with_name("repository"), folder, dirs_exist_ok=True)
    compileall.compile_dir(folder, quiet=1)  # or a load changes its folder, and Triton loads it again
    for name, config in ALL.items():
        add_ensemble(folder, name, config)
    return folder


def _keep_the_sum_as_state(repository):
    """This Triton has no ONNX backend, so it judges ONNX state by a Python model that does the same."""
    config = (repository / "running_sum" / "config.pbtxt").read_text().replace('"python"', '"onnxruntime"')
    shutil.rmtree(repository / "running_sum")
    add_model(repository, "running_sum", RUNNING_SUM, config.replace("oldest", f"{STATE} oldest"))
