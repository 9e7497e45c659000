import json

import numpy as np
import pytest

from dinfer.testing import RemoteFaults
from tests.measure.verify.planted import statuses, verify
from tests.support.models import onnx_file
from tests.support.processes import run, running

# Of its layers, only `marked` is given the value 49.
TEXT = """(float[2] x) => (float[2] y) {
    [square] a = Mul(x, x)
    [marked] b = Sqrt(a)
    [last] y = Sin(b)
}"""


@pytest.fixture
def arguments(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([7, 2]))
    return onnx_file(tmp_path, TEXT), "-d", tmp_path / "x.npy"


def test_an_error_planted_in_a_remote_worker_is_named(arguments):
    hosting = ("worker", "-c", "board=onnxruntime", "--listen", "127.0.0.1:0", "--allow-fault-injection")
    with running(*hosting) as worker, RemoteFaults(worker.address, standalone=True) as faults:
        assert verify(*arguments, "--remote", worker.address, "--stages", 2)["passed"]
        faults.add("execute", input_holds=49, corrupt=True)
        done = run("verify", *arguments, "--remote", worker.address, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (1, "")
    assert statuses(report) == {"square": "within", "marked": "beyond", "last": "within"}
    assert {(layer["backend"], layer["against"]) for layer in report["layers"]} == {("board", "reference")}


def test_on_ray(arguments, ray_address):
    report = verify(*arguments, "--ray", ray_address)
    assert report["passed"]
    assert set(statuses(report).values()) == {"within"}
