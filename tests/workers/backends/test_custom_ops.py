"""Operator libraries, tried with that of onnxruntime-extensions."""

import json
import shutil
from dataclasses import replace
from importlib.metadata import files

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc as triton
from onnx import helper
from tritonclient.utils import InferenceServerException

import dinfer
from dinfer.backend import UsageError
from dinfer.backend.registry import BackendChoice
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wiring import wire
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.testing import inject
from dinfer_workers.worker import Worker
from tests.support.models import onnx_file, onnx_model
from tests.support.processes import run

# Importing the package would switch every process that the tests start to protobuf's Python implementation.
(LIBRARY,) = (str(x.locate()) for x in files("onnxruntime-extensions") if x.match("_extensions_pydll*.so"))
AFTER_ITS_IMPORT = {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
OPTION = {"onnxruntime.custom_ops": LIBRARY}
ON_THE_CPU = {"cuda.custom_ops": LIBRARY, "cuda.provider": "CPUExecutionProvider"}
INPUTS = {"text": np.array([b"ab", b"cde"], object)}


@pytest.fixture
def path(tmp_path):
    """Only the library knows the types of `upper` and `length`."""
    model = onnx_model("""(string[n] text) => (string[n] loud, int64[n] twice) {
        upper = ai.onnx.contrib.StringUpper(text)
        length = ai.onnx.contrib.StringLength(upper)
        loud = StringConcat(upper, upper)
        twice = Add(length, length)
    }""")
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    onnx.save(model, tmp_path / "shout.onnx")
    return tmp_path / "shout.onnx"


@pytest.fixture
def unloaded(tmp_path):
    """A library that shows in the memory map of any process that has loaded it."""
    return shutil.copy(LIBRARY, str(tmp_path / "unloaded.so"))


def has_loaded(pid, library):
    return any(mapped.path == library for mapped in psutil.Process(pid).memory_maps())


def check(outputs):
    assert {name: x.tolist() for name, x in outputs.items()} == {
        "loud": [b"ABAB", b"CDECDE"],
        "twice": [4, 6],
    }


def test_without_the_library_its_layers_are_refused(path):
    with pytest.raises(dinfer.Error, match="StringUpper"):
        dinfer.load(path)


@pytest.mark.parametrize(("backend", "options"), [("onnxruntime", OPTION), ("cuda", ON_THE_CPU)])
def test_what_follows_its_layers_can_run_elsewhere(path, backend, options):
    pins = {"Add": "reference", "StringConcat": "reference"}
    with dinfer.load(path, backends=backend, options=options, pins=pins, keep_slivers=True) as model:
        assert [partition.backend for partition in model.plan.partitions] == [backend, "reference"]
        check(model.run(INPUTS))


def test_its_layers_are_timed(path):
    with dinfer.load(path, options=OPTION) as model, model.profile(layers=True) as profile:
        check(model.run(INPUTS))
    assert {"StringUpper", "StringLength"} <= {x["op"] for x in profile.to_json()["partitions"][0]["layers"]}


def test_a_saved_plan_keeps_it(path, tmp_path):
    done = run(
        "plan",
        path,
        "-O",
        f"onnxruntime.custom_ops={LIBRARY}",
        "--out",
        tmp_path / "plan.json",
        env=AFTER_ITS_IMPORT,
    )
    assert done.returncode == 0, done.stderr
    with dinfer.load(path, plan=tmp_path / "plan.json") as model:
        check(model.run(INPUTS))


def test_a_fallback_has_it(path):
    with (
        inject("cuda") as faults,
        dinfer.load(path, backends="cuda,onnxruntime", options=OPTION | ON_THE_CPU) as model,
    ):
        faults.add("execute", error="persistent")
        check(model.run(INPUTS))


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("absent.so", "has no such file"),
        (__file__, "not an operator library"),
        (np._core._multiarray_umath.__file__, "not an operator library.*RegisterCustomOps"),
    ],
    ids=["absent", "text", "another library"],
)
def test_a_wrong_library_is_the_users_mistake(path, library, expected):
    with pytest.raises(UsageError, match=f"custom_ops names .*{library}.*{expected}"):
        dinfer.load(path, options={"onnxruntime.custom_ops": [LIBRARY, library]})


def test_a_workers_load_call_cannot_name_one(tmp_path, unloaded):
    """The partition fails to compile on the worker's own backend, so its fallback is created."""
    with dinfer.load(
        onnx_file(tmp_path, "(float[2] x) => (float[2] uncompilable) { uncompilable = Neg(x) }")
    ) as model:
        fallback = BackendChoice("onnxruntime", "onnxruntime", {"custom_ops": unloaded})
        spec = wire(model.plan, "model")[1][0]
    worker = Worker(BackendChoice("mock", "mock"), "127.0.0.1", 0, "token", WorkerSettings())
    client = WorkerClient(worker.address, "token", standalone=True)
    try:
        client.load(replace(spec, fallbacks=(fallback,)), threads=1)
        assert [partition.degraded_to for partition in client.describe().partitions] == ["onnxruntime"]
    finally:
        client.close()
        worker.close()
    assert not has_loaded(None, unloaded)


def test_a_fallback_keeps_only_the_privileged_options_that_its_worker_was_started_with():
    options = {
        "custom_ops": "/ops.so",
        "provider_options": "trt_extra_plugin_lib_paths=/other.so",
        "tf32": "1",
    }
    limited = BackendChoice("gpu", "cuda", options).limited_to(
        {"custom_ops": ["/ops.so"], "provider_options": ""}
    )
    assert limited.options == {"custom_ops": "/ops.so", "tf32": "1"}


def test_a_repository_can_name_one_and_its_clients_cannot(ray_address, tmp_path, path, unloaded):
    def put(folder, library):
        (folder / "1").mkdir(parents=True)
        shutil.copy(path, folder / "1" / "model.onnx")
        (folder / "dinfer.yaml").write_text(f"options: {{onnxruntime.custom_ops: {library}}}")

    put(tmp_path / "models" / "shout", LIBRARY)
    put(tmp_path / "outside", unloaded)
    own_file = (tmp_path / "outside" / "dinfer.yaml").read_bytes()
    parameters = {"custom_ops": unloaded, "onnxruntime.custom_ops": unloaded}
    text = triton.InferInput("text", [2], "BYTES").set_data_from_numpy(INPUTS["text"])
    with (
        dinfer.serve(tmp_path / "models", replicas=1, allow_model_control=True) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        for name, arguments in [
            ("shout", {"config": json.dumps({"parameters": parameters})}),
            ("shout", {"config": "{}", "files": {"file:dinfer.yaml": own_file}}),
            ("../outside", {}),
            (str(tmp_path / "outside"), {}),
        ]:
            with pytest.raises(InferenceServerException):
                client.load_model(name, **arguments)
        result = client.infer("shout", [text], parameters=parameters)
        check({name: result.as_numpy(name) for name in ("loud", "twice")})
        with dinfer.Client(server.address) as own_client:
            status = own_client.status()
        assert all(has_loaded(worker["pid"], LIBRARY) for worker in status["workers"] if worker["partitions"])
        for pid in (None, status["gateway"]["pid"], *(worker["pid"] for worker in status["workers"])):
            assert not has_loaded(pid, unloaded)
