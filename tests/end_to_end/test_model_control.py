"""`dinfer load` and `dinfer unload`, on a server that is not restarted."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.grpc

import dinfer
from tests.support.command import command
from tests.support.load import steady_load
from tests.support.repositories import WIDTH, counter, put, rows, scaler
from tests.support.triton import fetch, listed, tensors

ENSEMBLE = f"""
platform: "ensemble" {listed("input", "x", [-1, WIDTH])} {listed("output", "y", [-1, WIDTH])}
ensemble_scheduling {{ step {{
  model_name: "m" model_version: %d input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }}
}} }}
"""


@pytest.fixture(scope="module")
def server(shared):
    """Each version of `m` multiplies by its number. Its first is corrupt."""
    files = {f"m/{number}/model.onnx": scaler(number) for number in (2, 3)} | {"m/1/model.onnx": "corrupt"}
    put(shared.folder, files | {"outer/config.pbtxt": ENSEMBLE % -1})
    return shared.load()


def served(server, name):
    """Each version with its replicas, and the flags that its notes say are pinned."""
    with dinfer.Client(server.address) as client:
        models = [each for each in client.status()["models"] if each["name"] == name]
    pinned = [note.split(",")[0].removeprefix("Pinned to ") for note in models[0]["notes"]]
    return {each["version"]: sum(len(s["workers"]) for s in each["stages"]) for each in models}, *pinned


def test_going_back_and_scaling_lose_no_request_and_do_not_undo_each_other(server, shared):
    def load(flags):
        return command(f"load {flags} -u {server.address}")

    def factor(name, value=1):
        result = triton.infer(name, tensors(rows(value=value)), client_timeout=60)
        (found,) = np.unique(result.as_numpy("y") / value)
        return found, result.get_response().model_version

    def ask_and_check(number):
        found, version = factor("m", number + 1)
        assert found == int(version)
        assert factor("outer", number + 1)[0] in (2, 3, 4)

    with tritonclient.grpc.InferenceServerClient(server.address) as triton, steady_load(ask_and_check, 2):
        assert load("m --version 2").out.startswith(
            "Serving version 2 of m, 1 replica on onnxruntime\nPinned"
        )
        assert (factor("m"), factor("outer")[0]) == ((2, "2"), 2)
        (model,) = load("m --replicas 2 --json").json["models"]
        assert (model["version"], len(model["stages"][0]["workers"])) == ("2", 2)

        for flags, sentence in {
            "m --version 9 --replicas 1": "m has no version 9; it has 1, 2, 3.",
            "m --version 1": "Version 1 of m, whose versions are 1, 2, 3, cannot be loaded.",
            "m --version 3 --replicas 1025": "at most 1024 replicas",
            "outer --replicas 2": "Scale its steps: 'm'.",
            "../m --version 2": "has no model '../m'",
        }.items():
            result = load(flags)
            assert (result.status, sentence in result.err) == (1, True), result.err
        triton.load_model("m")
        assert served(server, "m") == ({"2": 2}, "--version 2", "--replicas 2")

        assert load("m --version default").status == 0
        assert served(server, "m") == ({"3": 2}, "--replicas 2")

        put(shared.folder, {"exact/config.pbtxt": ENSEMBLE % 3})
        assert load("exact").status == 0
        assert "would stop the ensemble exact" in load("m --version 2").err
        assert factor("exact")[0] == 3
        assert command(f"unload exact -u {server.address} --json").json == {"model": "exact"}
        assert not triton.is_model_ready("exact")

        put(shared.folder, {"m/4/model.onnx": scaler(4)})
        assert load("m --replicas default").status == 0
        assert served(server, "m") == ({"3": 1},)  # scaling reads no files


def test_a_pin_reaches_past_a_version_policy_and_keeps_its_older_versions(server, shared):
    files = {f"chosen/{number}/model.onnx": scaler(number) for number in (1, 2, 3)}
    put(shared.folder, files | {"chosen/config.pbtxt": "version_policy { specific { versions: [1, 3] } }"})

    async def pin_and_unload():
        async with dinfer.AsyncClient(server.address) as client:
            await client.load("chosen", version=2)
            assert (await client.metadata("chosen"))["versions"] == ["1", "2"]
            await client.unload("chosen")
            await client.load("chosen")
            assert (await client.metadata("chosen"))["versions"] == ["1", "3"]

    asyncio.run(pin_and_unload())


def test_a_sequence_goes_on_through_a_change_of_replicas(server, shared, tmp_path):
    put(shared.folder, {"sum.tflite": counter(tmp_path, 10)})
    with dinfer.Client(server.address) as client:
        client.load("sum")
        for total, replicas in enumerate([(2, 3), 1, "default"], 11):
            assert client.infer("sum", {"x": np.float32([1])}, sequence="s")["y"].item() == total
            client.load("sum", replicas=replicas, timeout=60)
        assert client.infer("sum", {"x": np.float32([1])}, sequence="s", sequence_end=True)["y"].item() == 14


@pytest.mark.parametrize(
    ("parameters", "sentence"),
    [
        ({"version": 9}, "m has no version 9"),
        ({"version": "../1"}, "A version is a whole number"),
        ({"version": 1.5}, "must be a whole number or a string"),
        ({"replicas": True}, "must be a whole number or a string"),
        ({"replicas": 0}, "from 1 up"),
        ({"replicas": "3:2"}, "fewer than the least"),
        ({"replica": 2}, "not with 'replica'"),
    ],
)
def test_wrong_parameters_are_refused_over_rest(server, parameters, sentence):
    body = json.dumps({"parameters": parameters})
    response = fetch(server.http_address, "POST", "/v2/repository/models/m/load", body)
    assert sentence in json.loads(response.body)["error"]


@pytest.mark.parametrize("flags", ["--version new", "--replicas 0", "--replicas many"])
def test_wrong_flags_are_refused_before_any_call(flags):
    result = command(f"load m {flags}")
    assert (result.status, result.err.startswith(f"dinfer: {flags.split()[0]} takes")) == (2, True)
