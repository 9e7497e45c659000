"""Triton's extensions and REST, through its own clients and its load tool."""

import asyncio
import gzip
import json
import os
import re
import uuid

import numpy as np
import pytest
import tritonclient.grpc as by_grpc
import tritonclient.grpc.aio
import tritonclient.http as by_http
import tritonclient.http.aio
from tritonclient.utils import shared_memory

import dinfer
from tests.runtime.test_state import accumulator
from tests.support.models import tflite_file
from tests.support.perf_analyzer import perf_analyzer
from tests.support.processes import wait_until_idle
from tests.support.triton import add_model, fetch, refusal, stream, tensors

SCORES = "(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { y = Neg(x) z = Abs(x) }"
SCORES_CONFIG = """
    max_batch_size: 8
    dynamic_batching {}
    version_policy { all {} }
    output { name: "y" label_filename: "labels.txt" }
    output { name: "z" }"""
X = np.float32([[1, -2.5, 3, 0], [-4, 5, 6, -7]])


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    folder = shared.folder
    add_model(folder, "scores", SCORES.replace("Neg", "Relu"))
    add_model(folder, "scores", SCORES, SCORES_CONFIG, version=2, files={"labels.txt": "ant\nbee\ncat\n"})
    add_model(folder, "counted", SCORES, "max_batch_size: 8")
    add_model(folder, "flat", "(int8[1, 4] x) => (int8[1, 4] y) { y = Identity(x) }", "max_batch_size: 0")
    add_model(folder, "text", "(string[1] x) => (string[1] y) { y = Identity(x) }")
    add_model(folder, "sum", tflite_file(tmp_path_factory.mktemp("sum"), accumulator(False)))
    (folder / "broken.onnx").write_text("no model")
    return shared.load(failing=["broken"])


@pytest.fixture
def described(client, api):
    """Makes a call, and gives its answer as JSON. gRPC's has 64-bit numbers as strings."""
    options = {"as_json": True} if api is by_grpc else {}
    return lambda call, *arguments: getattr(client, call)(*arguments, **options)


def numbers(values):
    return list(map(int, values))


def test_health_metadata_and_configuration(client, described):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    ready = [client.is_model_ready(*key) for key in [("scores", "1"), ("scores", "3"), ("broken",), ("no",)]]
    assert ready == [True, False, False, False]
    assert {"classification", "model_repository", "system_shared_memory"} < set(
        described("get_server_metadata")["extensions"]
    )
    metadata = described("get_model_metadata", "scores")
    assert (metadata["versions"], numbers(metadata["inputs"][0]["shape"])) == (["1", "2"], [-1, 4])
    config = described("get_model_config", "scores")
    config = config.get("config", config)
    assert (config["max_batch_size"], numbers(config["input"][0]["dims"])) == (8, [4])
    assert (config["output"][0]["data_type"], config["output"][0]["label_filename"]) == (
        "TYPE_FP32",
        "labels.txt",
    )
    assert "dynamic_batching" in config


def test_versions_ids_and_chosen_outputs(client, api):
    newest = client.infer("scores", tensors({"x": X}, api), request_id="mine", priority=2, timeout=60_000_000)
    older = client.infer("scores", tensors({"x": X}, api), "1", [api.InferRequestedOutput("y")])
    np.testing.assert_array_equal(newest.as_numpy("y"), -X)
    np.testing.assert_array_equal(older.as_numpy("y"), np.maximum(X, 0))
    assert older.as_numpy("z") is None
    head = newest.get_response(as_json=True) if api is by_grpc else newest.get_response()
    assert (head["id"], head["model_name"], head["model_version"]) == ("mine", "scores", "2")


@pytest.mark.parametrize(
    ("model", "x", "statuses", "expected"),
    [
        ("other", X, ("NOT_FOUND", "404"), "no model 'other'"),
        ("broken", X, ("FAILED_PRECONDITION", "400"), "'broken' is not loaded"),
        ("scores", X[0], ("INVALID_ARGUMENT", "400"), "shape [4]; expected [n, 4]"),
    ],
)
def test_errors_have_a_status_and_a_sentence(client, api, model, x, statuses, expected):
    status, text = refusal(client.infer, model, tensors({"x": x}, api))
    assert status == statuses[api is by_http]
    assert expected in text


def test_classification(client, api):
    def best(model, x, count):
        outputs = [api.InferRequestedOutput("y", class_count=count)]
        return client.infer(model, tensors({"x": x}, api), outputs=outputs).as_numpy("y").tolist()

    assert best("scores", X, 2) == [[b"2.500000:1:bee", b"-0.000000:3"], [b"7.000000:3", b"4.000000:0:ant"]]
    assert best("flat", np.int8([[5, -128, 127, 5]]), 9) == [b"127:2", b"5:0", b"5:3", b"-128:1"]


def test_statistics(client, described, api):
    def counts():
        (model,) = described("get_inference_statistics", "counted")["model_stats"]
        each = model["inference_stats"]
        return np.array(
            numbers(model.get(key, 0) for key in ("inference_count", "execution_count"))
            + numbers(each[key].get("count", 0) for key in ("success", "fail"))
            + numbers([each["compute_infer"].get("ns", 0)])
        )

    before = counts()
    for _ in range(3):
        client.infer("counted", tensors({"x": X}, api))
    refusal(client.infer, "counted", tensors({"w": X}, api))
    *added, compute_ns = counts() - before
    assert added == [6, 3, 3, 1]
    assert compute_ns > 0
    everything = described("get_inference_statistics")["model_stats"]
    assert {("scores", "1"), ("scores", "2"), ("sum", "1")} < {(m["name"], m["version"]) for m in everything}


def test_the_repository_calls(client, described, api):
    def states():
        index = described("get_model_repository_index")
        return {entry["name"]: entry["state"] for entry in (index["models"] if api is by_grpc else index)}

    client.unload_model("flat")
    assert [states()[name] for name in ("flat", "broken", "scores")] == ["UNAVAILABLE"] * 2 + ["READY"]
    client.load_model("flat")
    assert states()["flat"] == "READY"
    own = {"config": "{}", "files": {"file:1/model.onnx": b"any"}}
    assert refusal(client.load_model, "flat", **own)[0] in ("UNIMPLEMENTED", "501")
    assert refusal(client.load_model, "absent")[0] in ("NOT_FOUND", "404")


def test_the_other_calls_are_unimplemented_with_a_sentence(client):
    for call, *arguments in [
        (client.get_cuda_shared_memory_status,),
        (client.register_cuda_shared_memory, "region", b"AAAA", 0, 8),
        (client.get_trace_settings,),
        (client.update_trace_settings, "scores", {"trace_rate": "1"}),
        (client.get_log_settings,),
    ]:
        status, text = refusal(call, *arguments)
        assert status in ("UNIMPLEMENTED", "501")
        assert re.fullmatch(r"[A-Z].{30,}\.", text)


@pytest.fixture
def memory(client):
    """It is registered from its 64th byte on. Triton's examples start with these two calls."""
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    handle = shared_memory.create_shared_memory_region("memory", key := f"/{uuid.uuid4().hex}", 256)
    try:
        client.register_system_shared_memory("region", key, 128, offset=64)
        yield handle, key
    finally:
        shared_memory.destroy_shared_memory_region(handle)


def in_memory(api, input_place, output_place):
    """Each place is a size and an offset."""
    x, y = api.InferInput("x", [2, 4], "FP32"), api.InferRequestedOutput("y")
    x.set_shared_memory("region", *input_place)
    y.set_shared_memory("region", *output_place)
    return {"inputs": [x], "outputs": [y, api.InferRequestedOutput("z")]}


def test_system_shared_memory(client, described, api, memory):
    handle, key = memory
    shared_memory.set_shared_memory_region(handle, [X], offset=64)
    result = client.infer("scores", **in_memory(api, (32, 0), (64, 32)))
    np.testing.assert_array_equal(shared_memory.get_contents_as_numpy(handle, np.float32, (2, 4), 96), -X)
    np.testing.assert_array_equal(result.as_numpy("z"), abs(X))
    status = described("get_system_shared_memory_status")
    (region,) = status["regions"].values() if api is by_grpc else status
    assert (region["key"], int(region["offset"]), int(region["byte_size"])) == (key, 64, 128)
    client.unregister_system_shared_memory("region")
    assert "No shared memory region" in refusal(client.infer, "scores", **in_memory(api, (32, 0), (32, 0)))[1]


def test_nothing_outside_a_region_is_touched(client, api, memory):
    key = memory[1]
    for places, expected in [
        (((32, 100), (32, 0)), "needs 132 bytes of the region"),
        (((32, 0), (32, 2**62)), "which has 128"),
        (((16, 0), (32, 0)), "expected 32 bytes"),
        (((32, 0), (16, 0)), "takes 32 bytes, but its shared memory has 16"),
    ]:
        assert expected in refusal(client.infer, "scores", **in_memory(api, *places))[1]
    for name, other_key, size, expected in [
        ("region", key, 8, "no other has"),
        ("large", key, 257, "which has 256"),
        ("outside", f"/../shm{key}", 8, "no further slash"),
        ("absent", f"{key}-absent", 8, "No such file"),
    ]:
        assert expected in refusal(client.register_system_shared_memory, name, other_key, size)[1]
    os.truncate(f"/dev/shm{key}", 70)
    assert "has shrunk" in refusal(client.infer, "scores", **in_memory(api, (32, 0), (32, 0)))[1]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(client, api, algorithm):
    x = np.tile(X, (50, 1))
    names = ["compression"] if api is by_grpc else ["request_compression", "response_compression"]
    result = client.infer("counted", tensors({"x": x}, api), **{f"{n}_algorithm": algorithm for n in names})
    np.testing.assert_array_equal(result.as_numpy("y"), -x)


def test_a_stream_answers_in_order_and_outlives_an_error(server):
    with stream(server.address) as (client, answer):
        for number in range(300):  # more than it reads ahead
            inputs = tensors({"w" if number == 7 else "x": X + number})
            client.async_stream_infer("scores", inputs, request_id=str(number))
        answers = [answer() for _ in range(300)]
    assert "no input 'w'" in answers.pop(7).message()
    for result in answers:
        np.testing.assert_array_equal(result.as_numpy("y"), -(X + int(result.get_response().id)))
    assert [int(result.get_response().id) for result in answers] == [n for n in range(300) if n != 7]


def test_the_asyncio_clients(server):
    async def requests():
        for number in range(3):
            yield {"model_name": "sum", "inputs": tensors({"x": np.float32([1])}), "sequence_id": "a"} | {
                "sequence_start": number == 0,
                "sequence_end": number == 2,
            }

    async def use(api, address):
        async with api.InferenceServerClient(address) as client:
            assert await client.is_model_ready("scores")
            calls = (client.infer("scores", tensors({"x": X + number}, api)) for number in range(20))
            for number, result in enumerate(await asyncio.gather(*calls)):
                np.testing.assert_array_equal(result.as_numpy("y"), -(X + number))
            if api is tritonclient.grpc.aio:
                sums = [result.as_numpy("y").item() async for result, _ in client.stream_infer(requests())]
                assert sums == [49, 64, 81]

    asyncio.run(use(tritonclient.grpc.aio, server.address))
    asyncio.run(use(tritonclient.http.aio, server.http_address))


def post(server, model, body, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return fetch(server.http_address, "POST", f"/v2/models/{model}/infer", body, headers)


@pytest.mark.parametrize("data", [X.tolist(), X.ravel().tolist()], ids=["nested", "flat"])
def test_plain_json_as_curl_sends_it(server, data):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": data}]}
    response = post(server, "scores/versions/2", body | {"outputs": [{"name": "y"}]})
    assert json.loads(response.body) == {
        "model_name": "scores",
        "model_version": "2",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 4], "data": (-X).ravel().tolist()}],
    }
    plain = post(server, "scores", body, Accept_Encoding="gzip, deflate").body
    assert gzip.decompress(post(server, "scores", body, Accept_Encoding="gzip").body) == plain


def test_an_outputs_own_choice_of_binary_data_wins(server):
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 4], "data": X.tolist()}],
        "outputs": [{"name": "y", "parameters": {"binary_data": False}}, {"name": "z"}],
        "parameters": {"binary_data_output": True},
    }
    response = post(server, "scores", body)
    length = int(response.headers["Inference-Header-Content-Length"])
    assert ["data" in output for output in json.loads(response.body[:length])["outputs"]] == [True, False]
    assert response.body[length:] == abs(X).tobytes()


def test_a_body_with_no_json_is_the_one_input(server):
    def raw(model, body):
        response = post(server, model, body, Inference_Header_Content_Length="0")
        assert response.status == 200, response.body
        length = int(response.headers["Inference-Header-Content-Length"])
        return by_http.InferenceServerClient.parse_response_body(response.body, header_length=length)

    np.testing.assert_array_equal(raw("scores", X[0].tobytes()).as_numpy("y"), -X[:1])
    assert raw("text", b"a file").as_numpy("y").tolist() == [b"a file"]
    assert post(server, "scores", bytes(15), Inference_Header_Content_Length="0").status == 400


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("-m scores -i grpc", 1),
        ("-m scores -i grpc --streaming", 1),
        ("-m scores -i grpc -b 4 --async --grpc-compression-algorithm gzip", 4),
        ("-m scores -i grpc --shared-memory system", 1),
        ("-m scores -i http -b 2 -x 1", 2),
        ("-m scores -i http --input-tensor-format json --output-tensor-format json", 1),
        ("-m scores -i http --shared-memory system", 1),
        ("-m sum -i grpc --streaming --sequence-length 5", 1),
        ("-m sum -i http --sync --sequence-length 5", 1),
    ],
)
def test_perf_analyzer(server, flags, rows):
    address = server.address if "grpc" in flags else server.http_address
    # With --request-count it now and then goes on waiting, though the server has answered them all.
    windows = "--measurement-interval", 250, "--stability-percentage", 100_000
    report = perf_analyzer(*flags.split(), "-u", address, "--concurrency-range", 4, *windows)
    requests, inferences = (
        int(re.search(f"{what} count: ([0-9]+)", report)[1]) for what in ("Successful request", "Inference")
    )
    assert requests > 0
    assert inferences == rows * requests
    assert re.search(r"queue \d+ usec .* compute infer [1-9]\d* usec", report)
    with dinfer.Client(server.address) as client:
        wait_until_idle(client)
        assert not any(model["sequences"] for model in client.status()["models"])
