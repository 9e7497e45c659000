"""A folder that changes while it is served, as tritonclient sees it."""

import contextlib
import logging
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import dinfer
from dinfer import timers
from dinfer.testing import RemoteFaults
from tests.support.command import command
from tests.support.engines import own_engine
from tests.support.load import steady_load
from tests.support.models import onnx_model
from tests.support.processes import wait_until
from tests.support.repositories import WIDTH, counter, put, rows, scaler, scaler_with_external_data

CLASSIFIER = f"""
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ {{ name: "x" data_type: TYPE_FP32 dims: [ {WIDTH} ] }} ]
output [ {{ name: "y" data_type: TYPE_FP32 dims: [ {WIDTH} ] label_filename: "labels.txt" }} ]
instance_group [ {{ count: 2 kind: KIND_GPU }} ]
dynamic_batching {{ }}
version_policy {{ latest {{ num_versions: 2 }} }}
"""
ONE_A_ROW = '{ name: "%s" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }'


@contextlib.contextmanager
def serving(folder, **settings):
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.ExitStack() as stack,
    ):
        patch.setenv(timers.WATCH.variable, "0.2")
        server = stack.enter_context(dinfer.serve(folder, allow_model_control=True, **settings))
        yield SimpleNamespace(
            folder=folder,
            server=server,
            address=server.address,
            triton=stack.enter_context(triton.InferenceServerClient(server.address)),
            client=stack.enter_context(dinfer.Client(server.address)),
        )


@pytest.fixture(scope="module")
def watched(ray_address, tmp_path_factory):
    """Each test has models of its own. It starts empty."""
    with serving(tmp_path_factory.mktemp("watched"), watch=True, allow_fault_injection=True) as served:
        yield served


@pytest.fixture(autouse=True)
def tidy(request):
    yield
    if "watched" in request.fixturenames:
        served = request.getfixturevalue("watched")
        for path in served.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        wait_until(lambda: not index(served) and not any(w["partitions"] for w in workers(served)))


@pytest.fixture(scope="module")
def controlled(ray_address, tmp_path_factory):
    files = {f"classifier/{number}/model.onnx": scaler(number) for number in (1, 2, 10)}
    files |= {
        "classifier/config.pbtxt": CLASSIFIER,
        "classifier/labels.txt": "cat\ndog\n",
        "loose.onnx": scaler(5),
        "reshaped/1/model.onnx": onnx_model(
            "(float[n] x) => (float[n] y) { y = Neg(x) }"
        ).SerializeToString(),
        "reshaped/config.pbtxt": f"max_batch_size: 4 input {ONE_A_ROW % 'x'} output {ONE_A_ROW % 'y'}",
        "corrupt/1/model.onnx": scaler(1)[:999],
        "misspelt/1/model.onnx": scaler(1),
        "misspelt/dinfer.yaml": "replicsa: 2",
        "no_backend/1/model.onnx": scaler(1),
        "no_backend/dinfer.yaml": "backends: absent",
        "long_label/1/model.onnx": scaler(1),
        "long_label/config.pbtxt": f'output {{ label_filename: "{"x" * 300}" }}',
        "pipeline/config.pbtxt": 'platform: "ensemble"',
    }
    folder, outside = put(tmp_path_factory.mktemp("controlled"), files), tmp_path_factory.mktemp("outside")
    (folder / "linked.onnx").symlink_to(put(outside, {"m.onnx": scaler(7)}) / "m.onnx")
    with serving(folder) as served:
        served.outside = outside
        yield served


def ask(served, name, version="", value=1):
    """The version that answered, and the factor that it used."""
    x = rows(value=value)["x"]
    given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    result = served.triton.infer(name, [given], model_version=version, client_timeout=60)
    (factor,) = np.unique(result.as_numpy("y") / value)
    return result.get_response().model_version, factor


def index(served, name=None):
    """Each version's state, or why it is unavailable."""
    entries = served.triton.get_model_repository_index().models
    return {
        (entry.version if name else (entry.name, entry.version)): entry.reason or entry.state
        for entry in entries
        if name in (None, entry.name)
    }


def until_index(served, name, *ready, failed=()):
    def reached():
        found = index(served, name)
        versions = [{v for v, state in found.items() if (state == "READY") == good} for good in (True, False)]
        return versions == [set(ready), set(failed)] and found

    return wait_until(reached, 90)


def workers(served):
    return served.client.status()["workers"]


def held(served, name):
    return {p["version"] for worker in workers(served) for p in worker["partitions"] if p["model"] == name}


def checking(served, name, seen):
    """For models whose factor is their version."""

    def ask_and_check(number):
        version, factor = ask(served, name, value=number + 1)
        assert int(version) == factor
        seen.add(version)

    return ask_and_check


def kill_worker(served, name):
    pid = next(w["pid"] for w in workers(served) if any(p["model"] == name for p in w["partitions"]))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(w["pid"] != pid and w["reachable"] for w in workers(served)), 90)


def refusal(call, *arguments):
    with pytest.raises(InferenceServerException) as raised:
        call(*arguments)
    return raised.value.status().removeprefix("StatusCode."), raised.value.message()


def test_version_2_and_then_a_corrupt_version_3_under_load(watched):
    put(watched.folder, {"m/1/model.onnx": scaler(1)})
    until_index(watched, "m", "1")
    with steady_load(checking(watched, "m", seen := set()), flat_out=True) as load:
        put(watched.folder, {"m/2/model.onnx": scaler(2)})
        until_index(watched, "m", "2")
        load.goes_on()
        put(watched.folder, {"m/3/model.onnx": scaler(3)[:-20]})
        assert "m/3/model.onnx is" in until_index(watched, "m", "2", failed="3")["3"]
        assert seen == {"1", "2"}
        wait_until(lambda: held(watched, "m") == {"2"})
        put(watched.folder, {"m/3/model.onnx": scaler(3)})
        until_index(watched, "m", "3")
        load.goes_on()
        shutil.rmtree(watched.folder / "m/3")
        until_index(watched, "m", "2")
    assert seen == {"1", "2", "3"}


def test_a_file_overwritten_in_place_half_copied_and_deleted_and_then_a_worker_killed(watched):
    path = put(watched.folder, {"m/1/model.onnx": scaler(4)}) / "m/1/model.onnx"
    until_index(watched, "m", "1")

    def ask_and_check(_number):
        assert ask(watched, "m") in {("1", 4), ("1", 5)}

    with steady_load(ask_and_check, flat_out=True):
        path.write_bytes(scaler(5))
        wait_until(lambda: ask(watched, "m") == ("1", 5))
        path.write_bytes(scaler(6)[:4000])
        wait_until(lambda: any(model["problem"] for model in watched.client.status()["models"]))
        path.unlink()
        wait_until(lambda: "has no VERSION" in index(watched, "m").get("", ""))
        kill_worker(watched, "m")
    assert ask(watched, "m") == ("1", 5)


def test_a_graph_and_its_weights_that_are_overwritten_in_turn_are_never_mixed(watched, tmp_path):
    for factor in (1, 2, 3):
        scaler_with_external_data(tmp_path / f"{factor}/model.onnx", factor, "weights")
    folder = shutil.copytree(tmp_path / "1", watched.folder / "m/1")
    until_index(watched, "m", "1")

    def problems():
        return [model["problem"] for model in watched.client.status()["models"]]

    def copy_only_the_weights(factor):
        shutil.copy(tmp_path / f"{factor}/weights", folder)
        wait_until(lambda: any("'weights', but not 'model.onnx'" in str(problem) for problem in problems()))
        assert ask(watched, "m") == ("1", factor - 1)

    copy_only_the_weights(2)
    shutil.copy(tmp_path / "2/model.onnx", folder)
    wait_until(lambda: ask(watched, "m") == ("1", 2))
    copy_only_the_weights(3)
    watched.triton.load_model("m")
    assert ask(watched, "m") == ("1", 3)


def test_a_file_is_not_read_while_it_grows(watched, caplog):
    path, content = put(watched.folder, {"slow/1/model.onnx": b""}) / "slow/1/model.onnx", scaler(1)
    scans, scan = threading.Semaphore(0), dinfer.serving.repository.Folder.scan
    with path.open("wb", buffering=0) as file, pytest.MonkeyPatch.context() as patch:

        def copy_more_and_scan(folder):
            if folder._path == watched.folder:
                file.write(content[file.tell() :][:2000])
                scans.release()
            return scan(folder)

        patch.setattr(dinfer.serving.repository.Folder, "scan", copy_more_and_scan)
        until_index(watched, "slow", "1")
        patch.undo()
    assert all(scans.acquire(blocking=False) for _ in range(5))
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_version_that_is_filled_in_later_waits_for_its_writer(watched):
    put(watched.folder, {"m/1/model.onnx": scaler(1)})
    until_index(watched, "m", "1")
    (watched.folder / "m/2").mkdir()
    with (watched.folder / "m/2/model.onnx").open("wb", buffering=0) as file:
        file.write(content := scaler(2).replace(np.float32(2).tobytes(), bytes(4)))
        file.seek(0)
        wait_until(lambda: "still open for writing" in index(watched, "m").get("2", ""))
        assert ask(watched, "m") == ("1", 1)
        assert file.write(scaler(2)) == len(content)
    until_index(watched, "m", "2")
    assert ask(watched, "m") == ("2", 2)


@pytest.mark.parametrize("labels", ["classlabels_int64s = [7, 3]", 'classlabels_strings = ["no", "yes"]'])
def test_a_classifier_that_ends_in_zipmap_gives_a_tensor_and_names_its_classes(watched, tmp_path, labels):
    model = onnx_model(
        f"(float[n, 2] x) => (seq(map({'int64' if '7' in labels else 'string'}, float)) scores)"
        f"{{ p = Softmax(x) scores = ai.onnx.ml.ZipMap<{labels}>(p) }}"
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    inputs = {"x": np.float32([[0, 1], [5, 2]])}
    (expected,) = own_engine(path, inputs)
    with dinfer.load(path) as loaded:
        assert loaded.run(inputs)["scores"] == expected
    put(watched.folder, {"m.onnx": path.read_bytes()})
    until_index(watched, "m", "1")

    x = triton.InferInput("x", [2, 2], "FP32").set_data_from_numpy(inputs["x"])
    best = watched.triton.infer("m", [x], outputs=[triton.InferRequestedOutput("scores", class_count=2)])
    scores = watched.triton.infer("m", [x]).as_numpy("scores")
    for row, classes, wanted in zip(scores.tolist(), best.as_numpy("scores"), expected, strict=True):
        columns = {label: int(at) for _, at, label in (each.decode().split(":") for each in classes)}
        assert {label: row[at] for label, at in columns.items()} == {str(k): v for k, v in wanted.items()}


@pytest.mark.parametrize("stage", ["compile", "execute"])
def test_a_version_that_crashes_workers_leaves_the_old_one_serving(watched, stage):
    # With one replica, a warm-up has to wait for the worker's successor.
    own = f"replicas: {2 if stage == 'compile' else 1}"
    put(watched.folder, {"m/dinfer.yaml": own, "m/1/model.onnx": scaler(1)})
    until_index(watched, "m", "1")
    with RemoteFaults(watched.address) as faults:

        def ask_and_check(number):
            assert ask(watched, "m", value=number + 2) == ("1", 1)

        # A warm-up is told from the clients' requests by its made-up values.
        first_made_up = np.float32(np.random.default_rng(0).random())
        faults.add(stage, crash=True, input_holds=first_made_up if stage == "execute" else None)
        with steady_load(ask_and_check, flat_out=True):
            put(watched.folder, {"m/2/model.onnx": scaler(2)})
            assert "crashed each time" in until_index(watched, "m", "1", failed="2")["2"]
    wait_until(lambda: held(watched, "m") == {"1"} and all(w["reachable"] for w in workers(watched)), 90)


def test_a_sequence_ends_on_the_version_that_it_began_on(watched, tmp_path):
    def step(sequence, **flags):
        return watched.client.infer("sum", {"x": np.float32([1])}, sequence=sequence, **flags)["y"].item()

    put(watched.folder, {"sum/1/model.tflite": counter(tmp_path, 100)})
    until_index(watched, "sum", "1")
    assert step("old") == 101
    put(watched.folder, {"sum/2/model.tflite": counter(tmp_path, 200)})
    until_index(watched, "sum", "2")
    assert [step("new"), step("old"), step("new")] == [201, 102, 202]
    assert held(watched, "sum") == {"1", "2"}
    assert step("old", sequence_end=True) == 103
    wait_until(lambda: held(watched, "sum") == {"2"})


def test_a_worker_that_is_added_gets_traffic_from_a_connection_that_was_open(watched):
    def holders():
        return [worker for worker in workers(watched) if worker["backend"] == "mock"]

    own = "backends: mock\noptions: {mock.ops: all, mock.layer_ms: 5}\nreplicas: "
    put(watched.folder, {"m.dinfer.yaml": own + "1", "m.onnx": scaler(1)})
    until_index(watched, "m", "1")
    with steady_load(checking(watched, "m", set()), flat_out=True):
        (first,) = holders()
        put(watched.folder, {"m.dinfer.yaml": own + "2"})
        wait_until(lambda: [sum(w["handles_sent"].values()) > 20 for w in holders()] == [True, True], 90)
    assert holders()[0]["weight_bytes_received"] == first["weight_bytes_received"] == 4 * WIDTH


def test_a_load_that_failed_for_a_passing_reason_is_tried_again(watched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        put(watched.folder, {"m.onnx": scaler(1)})
        assert "No space left" in until_index(watched, "m", failed="1")["1"]
    until_index(watched, "m", "1")


def test_broken_models_stop_no_other(controlled):
    found = index(controlled)
    assert {key for key, state in found.items() if state == "READY"} == {
        ("classifier", "2"),
        ("classifier", "10"),
        ("linked", "1"),
        ("loose", "1"),
        ("reshaped", "1"),
    }
    assert "did you mean 'replicas'" in found["misspelt", ""]
    assert "truncated" in found["corrupt", "1"]
    assert "'absent'" in found["no_backend", "1"]
    assert "ensemble" in found["pipeline", ""]
    assert "too long" in found["long_label", ""]
    assert controlled.triton.is_server_ready()
    assert refusal(ask, controlled, "corrupt")[1].startswith("'corrupt' is not loaded: ")


def test_triton_s_config_is_followed_and_models_share_workers(controlled):
    assert [ask(controlled, "classifier", version) for version in ("", "2")] == [("10", 10), ("2", 2)]
    assert refusal(ask, controlled, "classifier", "1")[0] == "NOT_FOUND"
    config = controlled.triton.get_model_config("classifier").config
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (8, True)
    x = np.eye(2, WIDTH, dtype=np.float32)
    best = controlled.triton.infer(
        "classifier",
        [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)],
        outputs=[triton.InferRequestedOutput("y", class_count=1)],
    )
    assert best.as_numpy("y").tolist() == [[b"10.000000:0:cat"], [b"10.000000:1:dog"]]
    assert len(workers(controlled)) == 2
    assert all("classifier" in {p["model"] for p in w["partitions"]} for w in workers(controlled))


def test_clients_see_the_shapes_of_a_reshape_and_it_is_batched(controlled):
    config = controlled.triton.get_model_config("reshaped").config
    assert (config.input[0].dims, config.output[0].dims, config.HasField("dynamic_batching")) == (
        [1],
        [1],
        True,
    )
    x = np.arange(10, dtype=np.float32).reshape(10, 1)
    np.testing.assert_array_equal(controlled.client.infer("reshaped", {"x": x})["y"], -x, strict=True)


def test_status_shows_notes_batching_and_what_is_not_served(controlled):
    lines = [" ".join(line.split()) for line in command(f"status -u {controlled.address}").out.splitlines()]
    assert any(line.startswith("classifier 10 ready onnxruntime (2) up to 8") for line in lines)
    assert "classifier: Ignored in config.pbtxt: instance_group.kind." in lines
    assert "corrupt 1 failed" in lines
    assert any(line.startswith("misspelt: ") and "did you mean" in line for line in lines)


def test_loading_again_sends_no_weight_and_leaks_nothing(controlled):
    def cycle():
        controlled.triton.unload_model("loose")
        assert index(controlled, "loose") == {"": "unloaded"}
        assert refusal(ask, controlled, "loose")[1].endswith("or a client has unloaded it.")
        wait_until(lambda: not held(controlled, "loose"))
        controlled.triton.load_model("loose")
        assert ask(controlled, "loose") == ("1", 5)

    def usage():
        status = controlled.client.status()
        pids = [status["gateway"]["pid"], *(worker["pid"] for worker in status["workers"])]
        copies = [m for m in psutil.Process().memory_maps(grouped=False) if "dinfer-" in m.path]
        return {
            "weights": [worker["weight_bytes_received"] for worker in status["workers"]],
            "partitions": sorted(len(worker["partitions"]) for worker in status["workers"]),
            "pids": pids,
            "copies": len(copies),
            "descriptors": sum(psutil.Process(pid).num_fds() for pid in pids),
        }

    cycle()
    before = usage()
    for _ in range(12):
        cycle()
    after = usage()
    assert after.pop("descriptors") <= before.pop("descriptors") + 4  # one for each load would be 12
    assert after.pop("copies") <= before.pop("copies")
    assert after == before


def test_a_new_model_is_listed_and_is_loaded_only_when_asked_for(controlled):
    put(controlled.folder, {"new/1/model.onnx": scaler(1)})
    assert until_index(controlled, "new", failed=[""]) == {"": "unloaded"}
    controlled.triton.load_model("new")
    put(controlled.folder, {"new/2/model.onnx": b"corrupt"})
    assert refusal(controlled.triton.load_model, "new")[0] == "FAILED_PRECONDITION"
    assert ask(controlled, "new") == ("1", 1)
    shutil.rmtree(controlled.folder / "new")
    controlled.triton.unload_model("new")
    wait_until(lambda: not index(controlled, "new"))


def test_a_client_cannot_reach_outside_the_repository(controlled):
    outside = controlled.outside
    for name in (
        f"../{outside.name}/m",
        f"../{outside.name}",
        str(outside / "m.onnx"),
        "",
        ".",
        "classifier/1",
    ):
        assert refusal(controlled.triton.load_model, name)[0] == "NOT_FOUND"
    (planted := controlled.folder / "planted.onnx").symlink_to(outside / "m.onnx")
    try:
        assert refusal(controlled.triton.load_model, "planted")[0] == "PERMISSION_DENIED"
    finally:
        planted.unlink()
    controlled.triton.unload_model("linked")
    controlled.triton.load_model("linked")  # the operator had this link loaded
    assert ask(controlled, "linked") == ("1", 7)
    wait_until(lambda: not index(controlled, "planted"))


def test_by_default_nothing_is_loaded_later_and_the_file_is_not_needed_again(ray_address, tmp_path):
    path = put(tmp_path, {"m.onnx": scaler(3)}) / "m.onnx"
    with (
        dinfer.serve(path) as server,
        triton.InferenceServerClient(server.address) as client,
        dinfer.Client(server.address) as own,
    ):
        for call in (client.load_model, client.unload_model):
            code, message = refusal(call, "m")
            assert (code, "--allow-model-control" in message) == ("PERMISSION_DENIED", True)
        path.write_bytes(scaler(4))
        served = SimpleNamespace(triton=client, client=own)
        kill_worker(served, "m")
        assert ask(served, "m") == ("1", 3)


@pytest.mark.parametrize(
    ("files", "message"),
    [({"README.md": ""}, "has no model"), ({"m.onnx": b"", "m.dinfer.yaml": "stage: 2"}, "'stages'")],
)
def test_a_folder_with_nothing_to_serve_is_an_error(ray_address, tmp_path, files, message):
    with pytest.raises(dinfer.Error, match=message):
        dinfer.serve(put(tmp_path, files))
