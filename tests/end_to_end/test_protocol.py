"""The gateway, through Triton's client and Triton's own message classes."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc

import dinfer
from tests.support.models import floats, onnx_file
from tests.support.processes import run, wait_until_idle
from tests.support.triton import add_model, refusal, tensors

LIMIT = 80 << 20
# Each datatype's name in ONNX, its NumPy type, and its field in typed contents.
TYPES = {
    "BOOL": ("bool", bool, "bool"),
    **{f"INT{n}": (f"int{n}", f"int{n}", "int64" if n == 64 else "int") for n in (8, 16, 32, 64)},
    **{f"UINT{n}": (f"uint{n}", f"uint{n}", "uint64" if n == 64 else "uint") for n in (8, 16, 32, 64)},
    "FP16": ("float16", "float16", None),
    "BF16": ("bfloat16", ml_dtypes.bfloat16, None),
    "FP32": ("float", "float32", "fp32"),
    "FP64": ("double", "float64", "fp64"),
    "BYTES": ("string", object, "bytes"),
}


def extremes(datatype, rows=2):
    dtype = np.dtype(TYPES[datatype][1])
    if datatype in ("BYTES", "BOOL"):
        row = [b"", "zürich\0".encode(), b"a" * 300] if datatype == "BYTES" else [True, False, True]
    else:
        limits = np.iinfo(dtype) if "INT" in datatype else ml_dtypes.finfo(dtype)
        row = [limits.min, limits.max, 1]
    return np.array([row] * rows, dtype).reshape(rows, 3)


@pytest.fixture(scope="module")
def every_type(shared):
    """One worker adds an axis to each input, and another takes it away."""
    ends = [
        ", ".join(f"{kind}[?, 3] {end}{name}" for name, (kind, _, _) in TYPES.items())
        for end in ("in", "out")
    ]
    layers = " ".join(f"t{n} = Unsqueeze(in{n}, axis) out{n} = Squeeze(t{n}, axis)" for n in TYPES)
    layers += " t = Unsqueeze(x, axis) y = Squeeze(t, axis)"
    text = f"({ends[0]}, float x) => ({ends[1]}, float y) {{ {layers} }}"
    settings = {"backends": "mock,onnxruntime,reference", "options": {"mock.ops": "Unsqueeze"}}
    settings |= {"optimize": False, "keep_slivers": True}
    add_model(shared.folder, "model", text, files={"dinfer.yaml": json.dumps(settings)}, axis=np.int64([0]))
    server = shared.load()
    assert len(server.plans["model"].typical_bytes) >= len(TYPES)
    return server


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    text = """(float[n, 4] x, int8[1] i) => (float[n, 4] y, float[n, 1] z) {
        a = Neg(x) j = Cast<to = 7>(i) z = Gather<axis = 1>(a, j) y = Abs(a) }"""
    path = onnx_file(tmp_path_factory.mktemp("model"), text)
    with dinfer.serve(path, name="m", stages=2, replicas=2, max_request_bytes=LIMIT) as running:
        yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


def request(model="m", raw=None, **changes):
    """A good request, but for `changes` to its first input."""
    message = service_pb2.ModelInferRequest(model_name=model)
    message.inputs.add(**{"name": "x", "datatype": "FP32", "shape": [1, 4], **changes})
    message.inputs.add(name="i", datatype="INT8", shape=[1])
    message.raw_input_contents.extend([floats(1, 4).tobytes(), b"\0"] if raw is None else raw)
    return message


def typed(x, i):
    message = request(raw=[], contents={"fp32_contents": x})
    message.inputs[1].contents.int_contents.extend(i)
    return message


def changed(message, **fields):
    message.MergeFrom(service_pb2.ModelInferRequest(**fields))
    return message


def test_the_core_calls(server):
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert [client.is_model_ready(*key) for key in [("m",), ("m", "1"), ("m", "2"), ("n",)]] == [
            1,
            1,
            0,
            0,
        ]
        about = client.get_server_metadata()
        assert (about.name, about.version) == ("dinfer", dinfer.__version__)
        metadata, config = client.get_model_metadata("m"), client.get_model_config("m").config
    assert (metadata.platform, metadata.versions, config.name, config.max_batch_size) == (
        "onnx_onnxv1",
        ["1"],
        "m",
        0,
    )
    described = [(t.name, t.datatype, t.shape) for t in (*metadata.inputs, *metadata.outputs)]
    assert described == [
        ("x", "FP32", [-1, 4]),
        ("i", "INT8", [1]),
        ("y", "FP32", [-1, 4]),
        ("z", "FP32", [-1, 1]),
    ]
    assert [(t.name, t.data_type, t.dims) for t in (config.input[1], config.output[1])] == [
        ("i", 6, [1]),
        ("z", 11, [-1, 1]),
    ]


def test_health_and_reflection(channel):
    check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    services = {name: DescriptorPool(database).FindServiceByName(name) for name in database.get_services()}
    assert "Check" in services["grpc.health.v1.Health"].methods_by_name
    assert "ModelInfer" in services["inference.GRPCInferenceService"].methods_by_name


@pytest.mark.parametrize("rows", [2, 0, 20_000])
def test_every_datatype_and_a_scalar_come_back_unchanged(every_type, rows):
    inputs = {f"in{name}": extremes(name, rows) for name in TYPES} | {"x": floats()}
    with dinfer.Client(every_type.address) as client:
        for got, sent in zip(client.infer("model", inputs).values(), inputs.values(), strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)
        wait_until_idle(client)


def test_every_datatype_with_tritons_client(every_type):
    inputs = [triton.InferInput(f"in{n}", [2, 3], n).set_data_from_numpy(extremes(n)) for n in TYPES]
    with triton.InferenceServerClient(every_type.address) as client:
        result = client.infer(
            "model", [*inputs, triton.InferInput("x", [], "FP32").set_data_from_numpy(floats())]
        )
    for name in TYPES:
        np.testing.assert_array_equal(result.as_numpy(f"out{name}"), extremes(name), strict=True)


@pytest.mark.parametrize(("binary", "rows"), [(True, 2), (True, 0), (False, 2), (False, 0)])
def test_every_datatype_over_rest(every_type, binary, rows):
    """tritonclient writes no 16-bit floats as JSON, and reads no BF16 from it."""
    inputs, outputs = tensors({"x": floats()}, tritonclient.http, binary_data=binary), []
    for name in TYPES:
        inputs.append(tritonclient.http.InferInput(f"in{name}", [rows, 3], name))
        inputs[-1].set_data_from_numpy(extremes(name, rows), binary or name in ("FP16", "BF16"))
        outputs.append(tritonclient.http.InferRequestedOutput(f"out{name}", binary or name == "BF16"))
    with tritonclient.http.InferenceServerClient(every_type.http_address) as client:
        result = client.infer(
            "model", inputs, outputs=[*outputs, tritonclient.http.InferRequestedOutput("y")]
        )
    assert result.as_numpy("y").tolist() == floats().tolist()
    for name in TYPES:
        got = result.as_numpy(f"out{name}")
        if name == "BYTES" and not binary:
            got = np.array([text.encode() for text in got.flat], object).reshape(got.shape)
        np.testing.assert_array_equal(got, extremes(name, rows))


def test_16_mib_cross_two_workers_by_rest(server):
    inputs = {"x": floats(1 << 20, 4), "i": np.int8([0])}
    with tritonclient.http.InferenceServerClient(server.http_address) as client:
        result = client.infer("m", tensors(inputs, tritonclient.http))
    np.testing.assert_array_equal(result.as_numpy("y"), np.abs(inputs["x"]))


def test_shared_memory_and_model_control_are_off_and_not_advertised(server):
    with triton.InferenceServerClient(server.address) as client:
        assert not {"system_shared_memory", "model_repository"} & set(client.get_server_metadata().extensions)
        for flag, call, *arguments in [
            ("--allow-client-shm", client.register_system_shared_memory, "region", "/key", 8),
            ("--allow-model-control", client.unload_model, "m"),
        ]:
            status, text = refusal(call, *arguments)
            assert (status, flag in text) == ("PERMISSION_DENIED", True)


def test_typed_contents_of_every_datatype_that_has_them(every_type):
    message = service_pb2.ModelInferRequest(model_name="model", id="mine")
    message.inputs.add(name="x", datatype="FP32", contents={"fp32_contents": [1]})
    for name, (_, _, field) in TYPES.items():
        contents = {f"{field}_contents": extremes(name).ravel().tolist()} if field else {}
        message.inputs.add(name=f"in{name}", datatype=name, shape=[2 if field else 0, 3], contents=contents)
    with grpc.insecure_channel(every_type.address) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
    assert (response.id, response.model_name, response.model_version) == ("mine", "model", "1")
    for name in (name for name in TYPES if TYPES[name][2]):
        np.testing.assert_array_equal(triton.InferResult(response).as_numpy(f"out{name}"), extremes(name))


@pytest.mark.parametrize(
    ("message", "code", "expected"),
    [
        (request(name="X"), "INVALID_ARGUMENT", "no input 'X'; it takes 'x', 'i'"),
        (request(name="X" * 100_000), "INVALID_ARGUMENT", "no input 'XXX"),
        (request(datatype="FP64"), "INVALID_ARGUMENT", "datatype 'FP64'; expected FP32"),
        (request(shape=[4]), "INVALID_ARGUMENT", "shape [4]; expected [n, 4]"),
        (request(shape=[-1, 4]), "INVALID_ARGUMENT", "shape [-1, 4], which is invalid"),
        (
            request(raw=[bytes(15), b"\0"]),
            "INVALID_ARGUMENT",
            "expected 16 bytes for float32 [1, 4], but got 15",
        ),
        (request(raw=[bytes(16)]), "INVALID_ARGUMENT", "has 1 for 2 inputs"),
        (request(contents={"fp32_contents": [1]}), "INVALID_ARGUMENT", "no typed contents"),
        (
            request(name="i", datatype="INT8", shape=[1], raw=[b"\0"] * 2),
            "INVALID_ARGUMENT",
            "'i' is given twice",
        ),
        (request(raw=[bytes(16), b"\x09"]), "INVALID_ARGUMENT", "idx=9"),
        (typed([1, 2, 3], [0]), "INVALID_ARGUMENT", "expected 4 values in fp32_contents"),
        (typed([1, 2, 3, 4], [256]), "INVALID_ARGUMENT", "256 is outside the range of INT8"),
        (service_pb2.ModelInferRequest(model_name="m"), "INVALID_ARGUMENT", "lacks the input 'x'"),
        (changed(request(), outputs=[{"name": "w"}]), "INVALID_ARGUMENT", "no output 'w'; it gives 'y', 'z'"),
        (request(model="other"), "NOT_FOUND", "no model 'other'; this server has 'm'"),
        (changed(request(), model_version="2"), "NOT_FOUND", "no version '2'"),
        (request(shape=[2**60, 4]), "RESOURCE_EXHAUSTED", f"limit is {LIMIT}"),
        (
            request(parameters={"shared_memory_region": {"string_param": "r"}}),
            "INVALID_ARGUMENT",
            "has 2 for 1 inputs",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_request_is_told_what_was_expected_and_the_server_goes_on(channel, message, code, expected):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    with pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(message, timeout=30)
    assert raised.value.code().name == code
    assert expected in raised.value.details()
    assert stub.ModelInfer(request()).raw_output_contents[0] == np.abs(floats(1, 4)).tobytes()


def test_bytes_that_are_no_request(channel):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff\xff")
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_64_mib_pass_and_more_than_the_limit_is_refused(server):
    large = floats(4 << 20, 4)
    with dinfer.Client(server.address) as client:
        np.testing.assert_array_equal(client.infer("m", {"x": large, "i": np.int8([0])})["y"], np.abs(large))
        with pytest.raises(dinfer.Error) as raised:
            client.infer("m", {"x": np.zeros((6 << 20, 4), np.float32), "i": np.int8([0])})
        assert raised.value.code == "RESOURCE_EXHAUSTED"
        wait_until_idle(client)


def test_concurrent_requests_use_every_replica_and_get_their_own_answers(server):
    def call(seed):
        x = floats(1 + seed % 3 * 1000, 4, seed=seed)
        try:
            answer = client.infer("m", {"x": x, "i": np.int8([seed % 5])}, outputs=["z"], timeout=60)
        except dinfer.Error as error:
            return seed % 5 == 4 and error.code == "INVALID_ARGUMENT"
        return list(answer) == ["z"] and np.array_equal(answer["z"][:, 0], -x[:, seed % 5])

    with dinfer.Client(server.address) as client, ThreadPoolExecutor(16) as pool:
        assert all(pool.map(call, range(400)))
        wait_until_idle(client)
        workers = client.status()["workers"]
    assert len(workers) == 4
    assert all(
        worker["handles_sent"]["inline"] and worker["handles_sent"]["shared_memory"] for worker in workers[:2]
    )


def test_the_async_client(server):
    async def use():
        async with dinfer.AsyncClient(server.address) as client:
            requests = [{"x": floats(2, 4, seed=seed), "i": np.int8([0])} for seed in range(20)]
            answers = await asyncio.gather(*(client.infer("m", inputs, version=1) for inputs in requests))
            assert all(np.array_equal(a["y"], abs(r["x"])) for a, r in zip(answers, requests, strict=True))
            assert (await client.metadata("m"))["inputs"][0] == {
                "name": "x",
                "datatype": "FP32",
                "shape": [-1, 4],
            }
            assert (await client.status())["models"][0]["ready"]
            with pytest.raises(dinfer.Error, match="no model 'other'"):
                await client.infer("other", requests[0])

    asyncio.run(use())


@pytest.mark.parametrize("modules", ["dinfer.client, tritonclient.grpc", "tritonclient.grpc, dinfer.client"])
def test_dinfer_and_tritonclient_work_together_in_either_order(server, modules):
    script = (
        f"import sys, {modules};"
        "print(tritonclient.grpc.InferenceServerClient(sys.argv[1]).is_model_ready('m'),"
        "dinfer.Client(sys.argv[1]).metadata('m')['name'])"
    )
    assert run("-c", script, server.address, command=sys.executable).stdout == "True m\n"


def test_the_client_ignores_a_proxy_for_loopback_and_says_when_it_is_misused(server, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://{server.address}")  # which is no proxy
    with dinfer.Client(server.address) as client:
        worker = client.status()["workers"][0]["address"]
        with pytest.raises(dinfer.Error, match="a dictionary by name"):
            client.infer("m", floats(1, 4))
    with pytest.raises(dinfer.Error, match="closed"):
        client.status()
    with dinfer.Client(worker) as client, pytest.raises(dinfer.Error, match="is it a worker's port"):
        client.status()
