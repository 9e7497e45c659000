"""The tosa backend as users meet it: loaded, served, and through `dinfer convert`."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

import dinfer
from dinfer.errors import InputError
from tests.support import corpus, tosa
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file
from tests.support.processes import is_alive, run, wait_until

WHOLLY_LOWERED = ["mnist_opset8.onnx", "st_mobilenet_v2_035_f32.onnx", "ultraface_rfb_320.onnx"]
PARTLY_LOWERED = [
    "dtln_1.onnx",
    "magika_v3_3.onnx",
    "shufflenet_v2_qoperator_int8.onnx",
    "tract_bidi_lstm.onnx",
]


@pytest.fixture(autouse=True)
def environment():
    tosa.tosa_python()


@pytest.fixture
def product(tmp_path):
    text = "(float[n, k] a, float[m, 3] b) => (float[n, 3] y) { p = MatMul(a, b) y = Relu(p) }"
    return onnx_file(tmp_path, text)


def operands(rows, depth=2):
    return {"a": floats(rows, depth), "b": floats(depth, 3, seed=1)}


def runners_under(process):
    found = [child for child in process.children(recursive=True) if is_alive(child)]
    return [child for child in found if any(part.endswith("runner.py") for part in child.cmdline())]


@pytest.mark.parametrize("name", WHOLLY_LOWERED + PARTLY_LOWERED)
def test_published_models_agree_with_onnxruntime(name):
    backends = "tosa" if name in WHOLLY_LOWERED else "tosa,reference"
    with dinfer.load(corpus.path(name), backends=backends, fallback=False, keep_slivers=True) as model:
        assert "tosa" in {partition.backend for partition in model.plan.partitions}
        inputs = corpus.random_inputs(name, model.inputs)
        assert_close(model.run(inputs), own_engine(corpus.path(name), inputs))


def test_free_dimensions_take_any_size_in_turn(product):
    with dinfer.load(product, backends="tosa", fallback=False) as model:
        for rows, depth in [(1, 2), (5, 2), (1, 7), (9000, 4), (2, 2), (3, 3), (1, 2)]:
            assert_close(model.run(inputs := operands(rows, depth)), own_engine(product, inputs))


def test_shapes_that_do_not_fit_are_the_request_s_fault(product):
    with dinfer.load(product, backends="tosa,reference") as model:
        with pytest.raises(InputError, match=r"failed on tosa: With inputs of \[1, 2\], \[5, 3\], the layer"):
            model.run({"a": floats(1, 2), "b": floats(5, 3)})
        assert not model.degraded


def test_a_size_that_tosa_lacks_goes_to_the_next_backend(product):
    with dinfer.load(product, backends="tosa,reference") as model:
        assert model.run(operands(0))["y"].shape == (0, 3)
        assert "TOSA has no empty ones" in model.degraded[0].reason


def test_arm_s_model_is_started_again_after_a_crash(product):
    with dinfer.load(product, backends="tosa", fallback=False) as model:
        before = model.run(operands(2))
        runners = runners_under(psutil.Process())
        assert runners
        for runner in runners:
            runner.kill()
        wait_until(lambda: not any(map(is_alive, runners)))
        assert_close(model.run(operands(2)), list(before.values()))


def test_nothing_is_printed_and_nothing_outlives_a_killed_program(tmp_path):
    """Not even Arm's model in the middle of a run that would take minutes."""
    path = onnx_file(tmp_path, "(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    program = f"""import dinfer, numpy
model = dinfer.load({str(path)!r}, backends="tosa", threads=1)
print(model.run({{"x": numpy.ones((1, 1), "f")}})["y"], flush=True)
model.run({{"x": numpy.ones((4000, 4000), "f")}})"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        try:
            assert parent.stdout.readline() == "[[1.]]\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            (runner,) = runners_under(psutil.Process(parent.pid))
            idle = runner.cpu_times().user
            wait_until(lambda: runner.cpu_times().user > idle + 0.3)
        finally:
            parent.kill()
        wait_until(lambda: not any(map(is_alive, family)), seconds=15)
        assert parent.stdout.read() == ""


def test_a_served_model_runs_in_the_environment_and_outlives_its_worker(product, ray_address):
    serving = dinfer.serve(product, backends="tosa", replicas=1, grpc_port=0, http_port=0)
    with serving as server, dinfer.Client(server.address) as client:
        (worker,) = client.status()["workers"]
        process = psutil.Process(worker["pid"])
        assert process.cmdline()[0] == tosa.tosa_python()
        assert_close(client.infer("model", operands(2)), own_engine(product, operands(2)))
        process.kill()
        assert_close(client.infer("model", operands(3)), own_engine(product, operands(3)))
        (worker,) = client.status()["workers"]
        successor = psutil.Process(worker["pid"])
    wait_until(lambda: not is_alive(successor))


def test_arm_s_commands_accept_a_converted_model(tmp_path):
    source, inputs = corpus.path("mnist_opset8.onnx"), {"Input3": floats(1, 1, 28, 28)}
    result = run("convert", source, "--out", path := tmp_path / "mnist.tosa")
    assert result.returncode == 0, result.stderr
    tosa.validate(path)
    np.save(tmp_path / "in.npy", inputs["Input3"])
    test = {
        "tosa_file": path.name,
        "ifm_name": ["Input3"],
        "ifm_file": ["in.npy"],
        "ofm_name": ["Plus214_Output_0"],
        "ofm_file": ["out.npy"],
    }
    (tmp_path / "desc.json").write_text(json.dumps(test))
    tosa.arm_tool("tosa_reference_model", "--test_desc", tmp_path / "desc.json")
    assert_close([np.load(tmp_path / "out.npy")], own_engine(source, inputs))


def test_the_file_holds_the_graph_s_operators_and_one_for_each_constant(tmp_path):
    """As Arm's translator reads it. MUL's third operand is its shift."""
    network = dinfer.Network("tflite")
    network.output(network.quantize(network.input("x", (1, 3, 3, 1)), "int32", (0.5, 10)))
    network.save(source := tmp_path / "model.tflite")
    result = run("convert", source, "--out", path := tmp_path / "model.tosa")
    assert result.returncode == 0, result.stderr
    tosa.validate(path)
    lines = path.with_suffix(".mlir").read_text().splitlines()
    operators = [line.split()[2] for line in lines if " = tosa." in line]
    assert operators == ["tosa.const"] * 3 + ["tosa.mul", "tosa.add", "tosa.cast"]
