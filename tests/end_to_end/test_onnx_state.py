"""Served ONNX models whose config has the server keep their state and make their control inputs."""

import numpy as np
import pytest

import dinfer
from tests.support.engines import assert_close
from tests.support.models import floats
from tests.support.sequence_models import CASES, CONTROLLED, control, sequences
from tests.support.triton import add_model, refusal, tensors

SERVED = {"cache": "cache", "strings": "strings", "file": "data file"}
STAGES = "stages: 2\nthreads: 1"
X = {"x": floats(1, 4)}


@pytest.fixture(scope="module")
def server(shared):
    for name, case in SERVED.items():
        CASES[case].add_to(shared.folder, name, STAGES)
    CONTROLLED.add_to(shared.folder, "controlled", STAGES)
    echo = "(string[1] x, string[1] id) => (string[1] y) { y = StringConcat(x, id) }"
    add_model(shared.folder, "named", echo, sequences(control("id", "CORRID", "data_type: TYPE_STRING")))
    echo = "(int32[1] x, int32[1] id) => (int32[1] y) { y = Add(x, id) }"
    add_model(shared.folder, "numbered", echo, sequences(control("id", "CORRID", "data_type: TYPE_INT32")))
    return shared.load()


@pytest.mark.parametrize("name", SERVED)
def test_sequences_follow_a_loop_that_carries_the_state(shared, client, api, name):
    case = CASES[SERVED[name]]
    judges = {sequence: case.loop(shared.folder / name / "1/model.onnx") for sequence in (1, 2)}
    for step, sequence in [(0, 1), (1, 1), (0, 2), (2, 1), (1, 2), (2, 2)]:
        inputs = case.inputs(step)
        flags = {"sequence_id": sequence, "sequence_start": step == 0, "sequence_end": step == 2}
        result = client.infer(name, tensors(inputs, api), **flags)
        expected = judges[sequence](inputs)
        answer = {name: value for name in expected if (value := result.as_numpy(name)) is not None}
        assert len(answer) == 1 + (name == "strings")  # the state stays on the server, unless it is listed
        assert_close(answer, [expected[name] for name in answer])


def test_each_step_gets_its_controls(shared, client, api):
    judge = CONTROLLED.loop(shared.folder / "controlled/1/model.onnx")
    for starts, ends in [(True, False), (False, False), (True, False), (False, True), (True, True)]:
        flags = {"sequence_id": 77, "sequence_start": starts, "sequence_end": ends}
        result = client.infer("controlled", tensors(X, api), **flags)
        controls = {
            "start": np.array([[starts]]),
            "end": np.float32([[2.5 if ends else -0.5]]),
            "ready": np.int32([[-3]]),
            "id": np.uint64([[77]]),
        }
        expected = judge(X | controls)
        assert_close([result.as_numpy("y"), result.as_numpy("seen")], [expected["y"], expected["seen"]])


def test_a_model_with_only_a_control_has_sequences(server):
    with dinfer.Client(server.address) as client:
        answer = client.infer("named", {"x": np.array([b"in "], object)}, sequence="hall", sequence_end=True)
    assert answer["y"].tolist() == [b"in hall"]


def test_an_id_that_its_control_cannot_hold_is_refused(client, api):
    inputs, whole = tensors({"x": np.int32([1])}, api), {"sequence_start": True, "sequence_end": True}
    assert client.infer("numbered", inputs, sequence_id=41, **whole).as_numpy("y").tolist() == [42]
    for wrong in ("hall", 1 << 31):
        assert refusal(client.infer, "numbered", inputs, sequence_id=wrong, **whole)[0] in (
            "INVALID_ARGUMENT",
            "400",
        )


def test_clients_neither_see_nor_send_what_the_server_makes(server, client, api):
    metadata = client.get_model_metadata("controlled")
    names = (
        [x["name"] for x in metadata["inputs"]]
        if isinstance(metadata, dict)
        else [x.name for x in metadata.inputs]
    )
    assert names == ["x"]
    whole = {"sequence_id": 5, "sequence_start": True, "sequence_end": True}
    for inputs, flags, words in [
        (X, {}, "sequence"),
        (X | {"h": floats(1, 4)}, whole, "'h'"),
        (X | {"start": np.array([[False]])}, whole, "'start'"),
        ({"x": floats(2, 4)}, whole, "batch"),
    ]:
        status, message = refusal(client.infer, "controlled", tensors(inputs, api), **flags)
        assert status in ("INVALID_ARGUMENT", "400")
        assert words in message


def test_a_sequence_keeps_its_state_while_another_initial_state_is_loaded(shared, server):
    case, path = CASES["data file"], shared.folder / "file/1/model.onnx"
    with dinfer.Client(server.address) as client:
        old = case.loop(path)
        assert_close(client.infer("file", X, sequence="old"), [old(X)["y"]])
        (shared.folder / "file/initial_state/first").write_bytes(bytes(16))
        shared.load()
        assert_close(client.infer("file", X, sequence="old", sequence_end=True), [old(X)["y"]])
        new = CASES["zero data"].loop(path)
        assert_close(client.infer("file", X, sequence="new", sequence_end=True), [new(X)["y"]])
