import json
import socket
import sys

import numpy as np
import onnx
import psutil
import pytest

from tests.support.models import floats, onnx_file, onnx_model
from tests.support.processes import run, running

MODEL = "(float[n, 2] x, float[n, 2] z) => (float[n, 2] y, float[n, 2] a) { a = Sub(x, z) y = Add(a, a) }"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("files")
    onnx_file(made, MODEL, name="double")
    np.save(made / "x.npy", floats(3, 2))
    np.save(made / "z.npy", np.ones((3, 2), np.float32))
    np.save(made / "wide.npy", np.full((3, 2), 1e300))
    np.save(made / "objects.npy", np.array([{}], object))
    (made / "short.npy").write_bytes((made / "x.npy").read_bytes()[:-4])
    return made


@pytest.fixture(scope="module")
def server(ray_address, folder):
    arguments = (
        "serve",
        folder / "double.onnx",
        "-c",
        "mock,onnxruntime",
        "--keep-slivers",
        "--grpc-port",
        0,
        "--ray",
        ray_address,
    )
    with running(*arguments) as process:
        yield process


def test_infer_prints_and_writes_outputs(server, folder, tmp_path):
    printed = run(
        "infer",
        "double",
        "-u",
        server.address,
        "-d",
        "x.npy,z.npy",
        "-w",
        f"{tmp_path}/y.npy,{tmp_path}/a.npy",
        cwd=folder,
    )
    assert printed.stdout.startswith("y: float32 [3, 2]\n")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 2 * (floats(3, 2) - 1))

    swapped = run(
        "infer",
        "double",
        "-u",
        server.address,
        "-d",
        "x.npy",
        "-d",
        "z.npy",
        "-i",
        "z,x",
        "-o",
        "a",
        "--json",
        cwd=folder,
    )
    data = (1 - floats(3, 2)).ravel().tolist()
    assert json.loads(swapped.stdout) == {
        "outputs": [{"name": "a", "datatype": "FP32", "shape": [3, 2], "data": data}]
    }


def test_infer_takes_any_tensor_file_and_names_the_best_class(server, tmp_path):
    (tmp_path / "both.json").write_text('{"z": [1, 1], "x": [2, 4]}')
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    arguments = f"infer double -u {server.address} -d both.json -o y -w y.txt --top 1 --labels labels.txt"
    assert run(*arguments.split(), cwd=tmp_path).stdout.split() == ["y:", "1", "6", "dog"]
    assert (tmp_path / "y.txt").read_text() == "y, Float32 : 2.0 6.0 "


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("other -d x.npy,z.npy", 1, "no model 'other'; this server has 'double'"),
        ("double -d x.npy", 2, "one file for each input ('x', 'z'), but has 1"),
        ("double -d x.npy,z.npy -i x.npy,z.npy", 1, "no input 'x.npy'; it takes 'x', 'z'"),
        ("double -d x.npy,wide.npy", 1, "1e+300 at [0, 0], which is too large for float32"),
        ("double -d x.npy,absent.npy", 1, "Cannot read absent.npy"),
        ("double -d x.npy,double.onnx", 1, "double.onnx is not UTF-8 text"),
        ("double -d x.npy,short.npy", 1, "short.npy is a damaged"),
        ("double -d x.npy,objects.npy", 1, "holds Python objects"),
        ("double -d x.npy,z.npy -w z.npy,absent/a.npy", 1, "Cannot write absent/a.npy"),
    ],
)
def test_infer_says_what_is_wrong_and_changes_no_file(server, folder, arguments, status, expected):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run("infer", *arguments.split(), "-u", server.address, cwd=folder)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1)
    assert expected in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_status(server):
    workers = json.loads(run("status", "-u", server.address, "--json").stdout)["workers"]
    assert [(w["backend"], len(w["partitions"]), w["live_handles"]) for w in workers] == [
        ("onnxruntime", 1, 0),
        ("mock", 1, 0),
    ]
    assert all(
        w["host"] == socket.gethostname() and psutil.Process(w["pid"]).name().startswith("ray::")
        for w in workers
    )
    assert workers[1]["address"] in run("status", "-u", server.address).stdout


def test_the_coordinator_loads_no_engine(server):
    assert not [m.path for m in psutil.Process(server.pid).memory_maps() if "onnxruntime" in m.path]


def test_a_server_or_ray_that_is_not_there(folder):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for command in (["status", "-u"], ["serve", folder / "double.onnx", "--grpc-port", 0, "--ray"]):
            result = run(*command, address)
            assert result.returncode == 1
            assert result.stderr.splitlines()[-1].startswith("dinfer: Cannot reach")


def test_plan(folder):
    arguments = (
        "plan",
        folder / "double.onnx",
        "-c",
        "mock",
        "-c",
        "onnxruntime",
        "--keep-slivers",
        "--stages",
        3,
        "--shape",
        "x=8,2",
    )
    plan = json.loads(run(*arguments, "--json").stdout)
    assert [(partition["backend"], partition["layers"]) for partition in plan["partitions"]] == [
        (
            "onnxruntime",
            [
                {
                    "name": "a",
                    "op": "onnx.Sub",
                    "origins": [],
                    "refusals": {"mock": "it supports only Add and 2-D convolution"},
                }
            ],
        ),
        (
            "mock",
            [
                {"name": "a", "op": "dinfer.MemCopy", "source": 0, "bytes": 64},
                {"name": "y", "op": "onnx.Add", "origins": [], "refusals": {}},
            ],
        ),
    ]
    for shown in (run(*arguments).stdout, run(*arguments, "--layers").stdout):
        assert all(
            text in shown for text in ("0 -> 1", "64 B", "supports only Add", "Made 2 of the 3 stages")
        )


def test_names_from_a_model_stay_text(tmp_path):
    model = onnx_model(MODEL)
    model.graph.node[0].name = "[red]a[/x]\x1b[2J\n"
    onnx.save(model, tmp_path / "model.onnx")
    assert r"[red]a[/x]\x1b[2J\n" in run("plan", tmp_path / "model.onnx", "--layers").stdout


def test_backends():
    listed = {entry["name"]: entry for entry in json.loads(run("backends", "--json").stdout)["backends"]}
    assert all(listed[name]["available"] for name in ("litert", "mock", "onnxruntime", "reference"))
    assert "layer_ms" in run("backends").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "plan",
        "plan double.onnx --stages 0",
        "plan double.onnx -c npu",
        "plan double.onnx -O fast",
        "plan double.onnx --shape x",
        "plan hf://owner",
        "status -u http://localhost:8001",
        "serve double.onnx --max-request-size lots",
        "serve double.onnx --max-request-size 4GiB",
    ],
)
def test_wrong_usage_exits_with_2(folder, arguments):
    result = run(*arguments.split(), cwd=folder)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


def test_help_imports_nothing_heavy():
    imports = run("-X", "importtime", "-m", "dinfer", "--help", command=sys.executable)
    assert "serve" in imports.stdout
    assert not {"numpy", "grpc", "ray", "onnx"} & set(imports.stderr.split())
