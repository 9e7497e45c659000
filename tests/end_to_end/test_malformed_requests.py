"""Requests that are wrong in every way, by gRPC and REST. None is the server's fault, or costs it much."""

import contextlib
import copy
import gzip
import json
import math
import socket

import grpc
import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

import dinfer
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import split_address
from dinfer.runtime.wire.pool import POOL
from tests.support.models import onnx_file
from tests.support.processes import wait_until_idle
from tests.support.triton import fetch

LIMIT = 1 << 30
MODEL = """(float[n, m] x, string[n] s, int8[n] i) => (float[n, m] y, string[n] t, int8[n] j) {
    y = Neg(x) t = Identity(s) j = Abs(i) }"""
JSON_LENGTH = "Inference-Header-Content-Length"
GOOD = {
    "id": "mine",
    "parameters": {"priority": 1, "timeout": 0, "sequence_id": 0, "binary_data_output": False},
    "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [[1.5, 2]]},
        {"name": "s", "datatype": "BYTES", "shape": [1], "data": ["a"]},
        {"name": "i", "datatype": "INT8", "shape": [1], "data": [3]},
    ],
    "outputs": [{"name": "y", "parameters": {"classification": 1, "binary_data": True}}, {"name": "t"}],
}
CALLERS_FAULT = {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "PERMISSION_DENIED"}
KEYS = "priority timeout classification sequence_id sequence_start sequence_end binary_data_size".split()
KEYS += [f"shared_memory_{key}" for key in ("region", "offset", "byte_size")]

sizes = st.sampled_from([-(2**63), -1, 0, 1, 2, 2**20, 2**27, 2**31, 2**32 + 1, 2**62, 2**63 - 1])
shapes = st.lists(sizes, min_size=2, max_size=2) | st.lists(sizes, max_size=3) | st.just([1] * 100)
words = st.sampled_from(["", "x", "y", "FP16", "BYTES", "BOOL", "INT64", "\0", "é" * 5000, *KEYS])
scalars = st.one_of(
    st.none(), st.booleans(), sizes, st.sampled_from([2**64 - 1, 10**400, "\ud800"]), st.floats(), words
)
values = st.recursive(scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(words, x), max_leaves=4)
parameters = st.dictionaries(
    st.sampled_from(KEYS),
    st.one_of(
        st.just({}),
        *(
            st.fixed_dictionaries({f"{kind}_param": choices})
            for kind, choices in {
                "bool": st.booleans(),
                "int64": sizes,
                "uint64": st.just(2**64 - 1),
                "double": st.floats(),
                "string": words,
            }.items()
        ),
    ),
    max_size=2,
)


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    path = onnx_file(tmp_path_factory.mktemp("model"), MODEL)
    with (
        dinfer.serve(path, replicas=1, max_batch=4, allow_client_shm=True) as running,
        grpc.insecure_channel(running.address) as running.channel,
        dinfer.Client(running.address) as client,
    ):
        yield running
        assert post(running, GOOD).status == 200
        wait_until_idle(client)
        assert client.status()["replacements"] == 0


def grpc_request(shape=(1, 2), data=bytes(8), **fields):
    return service_pb2.ModelInferRequest(
        model_name="model",
        inputs=[
            {"name": "x", "datatype": "FP32", "shape": shape},
            {"name": "s", "datatype": "BYTES", "shape": [1]},
            {"name": "i", "datatype": "INT8", "shape": [1]},
        ],
        raw_input_contents=[data, b"\1\0\0\0a", b"\3"],
        **fields,
    )


def call(server, data, method="ModelInfer"):
    """The status. The deadline is far beyond what a refusal takes, and short of what the work would."""
    try:
        server.channel.unary_unary(f"/{rpc.INFERENCE_SERVICE}/{method}")(data, timeout=20)
    except grpc.RpcError as error:
        return "OK" if "request's timeout" in error.details() else error.code().name  # it may really expire
    return "OK"


def post(server, body, headers=None, path="/v2/models/model/infer"):
    response = fetch(
        server.http_address, "POST", path, body if type(body) is bytes else json.dumps(body), headers
    )
    if response.status != 200:
        response.error = json.loads(response.body)["error"]
        assert 400 <= response.status < 500 or "request's timeout" in response.error, response.error
        assert len(response.error) < 2000
    return response


@settings(max_examples=150)
@given(shape=shapes, length=st.sampled_from([0, 4, 7, 8]), place=st.integers(0, 2), typed=st.booleans())
@example(shape=[2**27, 2], length=8, place=0, typed=False)
@example(shape=[2**20], length=8, place=1, typed=True)
@example(shape=[2**40, 0], length=0, place=0, typed=False)
def test_a_shape_that_the_data_does_not_fill_is_refused(server, shape, length, place, typed):
    request, body = grpc_request(data=bytes(length)), copy.deepcopy(GOOD)
    request.inputs[place].shape[:] = body["inputs"][place]["shape"] = shape
    body["inputs"][0]["data"] = [0] * (length // 4)
    if typed:
        request.ClearField("raw_input_contents")
        for tensor, contents in zip(request.inputs, ["fp32", "bytes", "int"], strict=True):
            filling = {"fp32": [0] * (length // 4), "bytes": [b"a"], "int": [3]}[contents]
            getattr(tensor.contents, f"{contents}_contents").extend(filling)
    x, s, i = (list(tensor.shape) for tensor in request.inputs)
    fits = (
        s == i == [1] and len(x) == 2 and 0 <= min(x) <= max(x) <= LIMIT // 4 and math.prod(x) == length // 4
    )
    data, text = request.SerializeToString(), json.dumps(body).encode()
    assert call(server, data) in ({"OK"} if fits and (typed or length != 7) else CALLERS_FAULT)
    assert (post(server, text).status == 200) == fits or max(x) > 2**18  # too many to classify


@settings(max_examples=150)
@given(own=parameters, of_input=parameters, of_output=parameters, output=st.sampled_from("ytj"))
def test_any_parameters(server, own, of_input, of_output, output):
    request = grpc_request(parameters=own, outputs=[{"name": output, "parameters": of_output}])
    request.inputs[0].MergeFrom(type(request.inputs[0])(parameters=of_input))
    assert call(server, request.SerializeToString()) in {"OK", *CALLERS_FAULT}


@settings(max_examples=200)
@given(st.data())
def test_damaged_bytes_sent_to_any_call(server, data):
    methods = [method.name for method in POOL.FindServiceByName(rpc.INFERENCE_SERVICE).methods]
    message = bytearray(grpc_request().SerializeToString())
    for place, byte in data.draw(st.lists(st.tuples(st.integers(0, len(message) - 1), st.integers(0, 255)))):
        message[place] = byte
    method = data.draw(st.just("ModelInfer") | st.sampled_from(methods))
    length = data.draw(st.none() | st.integers(0, len(message)))
    assert call(server, bytes(message[:length]), method) in {"OK", *CALLERS_FAULT}


def places_in(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places_in(child)


@settings(max_examples=400)
@given(st.data())
def test_json_with_any_value_in_any_place(server, data):
    body = copy.deepcopy(GOOD)
    places = list(places_in(body))
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.integers(0, 9)):
        node[key] = data.draw(values)
    else:
        del node[key]
    post(server, body)


@settings(max_examples=100)
@given(claimed=scalars, header=st.none() | sizes | st.sampled_from(["", "1.5", "²", "9" * 5000]))
def test_binary_sizes_that_are_not_so(server, claimed, header):
    body = copy.deepcopy(GOOD)
    body["inputs"][0] = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    body["inputs"][0]["parameters"] = {"binary_data_size": claimed}
    head = json.dumps(body).encode()
    assert post(server, head + bytes(8), {JSON_LENGTH: str(len(head) if header is None else header)}).error


@settings(max_examples=100)
@given(
    path=st.sampled_from(
        ["repository/index", "repository/models/{}/load", "systemsharedmemory/region/{}/register"]
    ),
    name=st.sampled_from(["model", "%ff", "%00", "..%2F..", "%7B", "a" * 1000]),
    body=values
    | st.dictionaries(st.sampled_from(["ready", "parameters", "key", "offset", "byte_size"]), values),
)
def test_the_other_routes_with_any_name_and_body(server, path, name, body):
    post(server, body, path=f"/v2/{path.format(name)}")
    assert fetch(server.http_address, "GET", f"/v2/models/{name}/versions/{name}/config").status == 404


@pytest.mark.parametrize(
    ("body", "headers", "status", "expected"),
    [
        (b"[" * 1_000_000, {}, 400, "nested too deeply"),
        (b'{"inputs":' * 100_000, {}, 400, "nested too deeply"),
        (json.dumps(GOOD).replace("[3]", "[" * 500 + "]" * 500).encode(), {}, 400, "holds a list"),
        (b"[" + b"[]," * 5_000_000 + b"[]]", {}, 413, "send tensors as binary data"),
        (b"", {}, 400, "not valid JSON"),
        (b"\xff\xfe\xfd", {}, 400, "not valid JSON"),
        (b"9" * 10_000, {}, 400, "not valid JSON"),
        (json.dumps(GOOD).replace("[3]", "[128]").encode(), {}, 400, "that INT8 cannot"),
        (json.dumps(GOOD).replace("1.5", "1e39").encode(), {}, 400, "that FP32 cannot"),
        (bytes(8), {JSON_LENGTH: "0"}, 400, "suits only a model that has one input"),
        (b"{}", {"Content-Length": str(2**40)}, 413, "over this server's limit"),
        (gzip.compress(b" " * (65 << 20), 1), {"Content-Encoding": "gzip"}, 413, "over this server's limit"),
        (b"{}", {"Origin": "http://other.example"}, 403, "pages of other sites"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bodies_that_are_no_request(server, body, headers, status, expected):
    response = post(server, body, headers)
    assert (response.status, expected in response.error) == (status, True), response.error


def test_a_body_that_is_not_compressed_as_it_says(server):
    headers = {"Content-Encoding": "gzip"}
    assert fetch(server.http_address, "POST", "/v2/models/model/infer", b"no gzip" * 9, headers).status == 400


def test_a_length_that_never_comes_holds_no_memory(server):
    def virtual_bytes():
        with dinfer.Client(server.address) as client:
            return psutil.Process(client.status()["gateway"]["pid"]).memory_info().vms

    before = virtual_bytes()
    head = "POST /v2/models/model/infer HTTP/1.1\r\nHost: h\r\n"
    head += f"{JSON_LENGTH}: 1\r\nContent-Length: {LIMIT}\r\n\r\n{{"
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(socket.create_connection(split_address(server.http_address))).send(
                head.encode()
            )
        assert post(server, GOOD).status == 200
        assert virtual_bytes() - before < LIMIT


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda request: request.inputs.extend([request.inputs[2]] * 5000), "INVALID_ARGUMENT"),
        (lambda request: [request.outputs.add(name="y") for _ in range(5000)], "INVALID_ARGUMENT"),
        (lambda request: request.raw_input_contents.__setitem__(1, b"\xff\xff\xff\xffa"), "INVALID_ARGUMENT"),
        (lambda request: request.inputs[1].shape.__setitem__(0, 2**20 + 1), "RESOURCE_EXHAUSTED"),
    ],
    ids=["inputs", "outputs", "a string's length", "strings"],
)
def test_counts_past_their_limits(server, change, code):
    change(request := grpc_request())
    assert call(server, request.SerializeToString()) == code
