"""A model that has a config.pbtxt, as Triton's own clients see it. The expected values are Triton's."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.grpc as by_grpc
from google.protobuf.json_format import ParseDict

import dinfer
from dinfer.testing import RemoteFaults
from tests.support.command import command
from tests.support.models import floats, onnx_file, tflite_file, tflite_graph, tflite_layer
from tests.support.processes import wait_until
from tests.support.triton import add_model, fetch, listed, refusal, stream, tensors

THREE = """(float[n, m] x) => (float[n, m] z, float[n, m] hidden, float[n, m] a) {
    z = Neg(x) hidden = Relu(x) a = Abs(x) }"""
TWO_OF_THREE = listed("input", "x", [3]) + listed("output", "z", [-1]) + listed("output", "a", [-1])
NEGATED = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
NEGATED_CONFIG = "max_batch_size: 4" + listed("input", "x", [3]) + listed("output", "y", [3])
SCALAR = "(float[2] x, float w) => (float[2] y, float s) { y = Mul(x, w) s = Neg(w) }"
SCALAR_CONFIG = "".join(
    listed(*each)
    for each in [("input", "x", [2]), ("input", "w", [1]), ("output", "y", [2]), ("output", "s", [1])]
)
RESHAPED = "(float[6] x, int64[2] to) => (float[?, ?] y) { a = Neg(x) y = Reshape(a, to) }"
OPTIONAL = """(float[2] x, optional(float[2]) extra) => (float[2] y) {
    a = Neg(x) has = OptionalHasElement(extra) one = Cast<to = 1>(has) y = Add(a, one) }"""
QUEUE = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
NAMES = "{'names': {0: 'person', 1: 'vélo'}}"
# The model's own shape, max_batch_size, dims and reshape; then a request's shape, and what the model sees.
RESHAPES = {
    "fixed": ("1, 3, 4", 0, [3, 4], [1, 3, 4], (3, 4), (1, 3, 4)),
    "flat": ("n", 8, [1], [], (5, 1), (5,)),
    "moved": ("n, 2, m", 8, [-1, 1, 2], [2, -1], (3, 7, 1, 2), (3, 2, 7)),
    "empty": ("n, m", 0, [-1, 1, -1], [-1, -1], (0, 1, 3), (0, 3)),
}
X, PAIR = floats(2, 3), np.float32([1, 2])


def lite(folder):
    layers = [tflite_layer("MUL", "x w", "y"), tflite_layer("NEG", "w", "s"), tflite_layer("ABS", "x", "h")]
    graph = tflite_graph("x w", "y h s", layers, {"x": (1, 2), "w": (), "y": (1, 2), "s": (), "h": (1, 2)})
    return tflite_file(folder, replace(graph, input_aliases={"pair": "x"}, output_aliases={"product": "y"}))


@pytest.fixture(scope="module")
def folder(shared, tmp_path_factory):
    folder, scratch = shared.folder, tmp_path_factory.mktemp("scratch")
    add_model(folder, "listed", THREE, "max_batch_size: 8" + TWO_OF_THREE)
    add_model(folder, "plain", THREE)
    add_model(folder, "changing", NEGATED, NEGATED_CONFIG)
    add_model(folder, "scalar", SCALAR, SCALAR_CONFIG)
    config = listed("input", "x", [6]) + listed("input", "to", [2], "optional: true", "INT64")
    add_model(folder, "override", RESHAPED, config + listed("output", "y", [-1, -1]), to=np.int64([2, 3]))
    add_model(folder, "optional", OPTIONAL, files={"dinfer.yaml": "stages: 2"})
    parameters = f'parameters {{ key: "metadata" value {{ string_value: "{NAMES}" }} }}'
    add_model(folder, "completed", "(float[n] x) => (float[n] y) { y = Neg(x) }", parameters)
    add_model(folder, "queued", NEGATED, NEGATED_CONFIG + QUEUE)
    add_model(folder, "queued_alone", NEGATED.replace("n,", "2,"), QUEUE)
    config = listed("input", "pair", [2], "reshape { shape: [1, 2] }") + listed("input", "w", [1])
    config += listed("output", "s", [1]) + listed("output", "product", [2], "reshape { shape: [1, 2] }")
    add_model(folder, "lite", lite(scratch), config)
    for name, (own, most, dims, shape, *_) in RESHAPES.items():
        sides = (
            listed(*side, dims, f"reshape {{ shape: {shape} }}") for side in [("input", "x"), ("output", "y")]
        )
        text = f"(float[{own}] x) => (float[{own}] y) {{ y = CumSum(x, axis) }}"
        add_model(folder, name, text, f"max_batch_size: {most}" + "".join(sides), axis=np.array(-1))
    add_model(folder, "planned", THREE, "max_batch_size: 8" + TWO_OF_THREE, files={"dinfer.yaml": "plan: p"})
    planning = command(f"plan {onnx_file(scratch, THREE)} --stages 3 --out {folder}/planned/p")
    assert planning.status == 0, planning.err
    return folder


@pytest.fixture(scope="module")
def server(shared, folder):
    return shared.load()


@pytest.fixture
def infer(client, api):
    def call(model, inputs, outputs=(), **options):
        wanted = [api.InferRequestedOutput(name) for name in outputs] or None
        return arrays_of(client.infer(model, tensors(inputs, api), outputs=wanted, **options))

    return call


def arrays_of(result):
    """In the order of the response."""
    head = (
        result.get_response(as_json=True)
        if isinstance(result, by_grpc.InferResult)
        else result.get_response()
    )
    return {output["name"]: result.as_numpy(output["name"]) for output in head["outputs"]}


def assert_same(actual, **expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def shapes(client, model):
    metadata = client.get_model_metadata(
        model, **({"as_json": True} if hasattr(client, "start_stream") else {})
    )
    return [
        (each["name"], list(map(int, each["shape"]))) for each in metadata["inputs"] + metadata["outputs"]
    ]


def config_of(server, model):
    """The same over both, as Triton's own schema reads it."""
    with by_grpc.InferenceServerClient(server.address) as client:
        config = client.get_model_config(model).config
    as_json = json.loads(fetch(server.http_address, "GET", f"/v2/models/{model}/config").body)
    assert ParseDict(as_json, type(config)()) == config
    return config


def test_a_version_that_contradicts_its_config_fails_and_the_old_one_goes_on(server, folder):
    contradictions = [
        (NEGATED.replace("x", "pixels"), "no input 'x'"),
        (NEGATED.replace("float", "double"), "'x' is FP64"),
        (NEGATED.replace("3", "5"), "'x' is [n, 5]"),
        (NEGATED.replace("n,", "1,"), "'x' is [1, 3] in the model, with no free first dimension"),
        (NEGATED.replace(" x)", " x, float[n] more)", 1), "'more' is not listed"),
    ]
    with by_grpc.InferenceServerClient(server.address) as client:
        for version, (text, _) in enumerate(contradictions, 2):
            add_model(folder, "changing", text, version=version)
        assert "contradicts its config.pbtxt" in refusal(client.load_model, "changing")[1]
        index = [each for each in client.get_model_repository_index().models if each.name == "changing"]
        assert [each.state for each in index] == ["READY"] + ["UNAVAILABLE"] * len(contradictions)
        for entry, (_, expected) in zip(index[1:], contradictions, strict=True):
            assert expected in entry.reason
        # Nor does a config that the loaded version contradicts take that out of service.
        (folder / "changing/config.pbtxt").write_text(NEGATED_CONFIG.replace('"y"', '"scores"'))
        refusal(client.load_model, "changing")
        result = client.infer("changing", tensors({"x": X}))
    assert result.get_response().model_version == "1"
    assert_same(arrays_of(result), y=-X)


@pytest.mark.parametrize("model", ["listed", "planned"])
def test_only_the_listed_outputs_come_and_in_the_order_of_their_names(client, infer, model):
    for asked in ([], ["z", "a"], ["z", "a"]):
        assert_same(infer(model, {"x": X}, asked), a=abs(X), z=-X)
    assert_same(infer(model, {"x": X}, ["z"]), z=-X)
    status, text = refusal(infer, model, {"x": X}, ["hidden"])
    assert status in ("INVALID_ARGUMENT", "400")
    assert "no output 'hidden'" in text
    assert shapes(client, model) == [("x", [-1, 3]), ("z", [-1, -1]), ("a", [-1, -1])]


def test_the_stream_has_that_order_and_dinfer_s_client_the_caller_s(server):
    wanted = [by_grpc.InferRequestedOutput(name) for name in "za"]
    with stream(server.address) as (client, take):
        client.async_stream_infer("listed", tensors({"x": X}), outputs=wanted)
        assert_same(arrays_of(take()), a=abs(X), z=-X)
    with dinfer.Client(server.address) as client:
        assert_same(client.infer("listed", {"x": X}, outputs=["z", "a"]), z=-X, a=abs(X))


def test_a_model_with_no_config_is_as_its_file_has_it(server, client, infer):
    wide = floats(2, 5)
    assert_same(infer("plain", {"x": wide}), z=-wide, hidden=np.maximum(wide, 0), a=abs(wide))
    assert_same(infer("plain", {"x": X}, ["z", "a"]), z=-X, a=abs(X))
    config = config_of(server, "plain")
    assert (config.platform, config.max_batch_size) == ("onnx_onnxv1", 0)


def test_a_size_that_the_config_fixes_is_reported_and_enforced(server, infer):
    assert config_of(server, "listed").input[0].dims == [3]
    assert "shape [2, 5]; expected [?, 3]" in refusal(infer, "listed", {"x": floats(2, 5)})[1]


def test_a_scalar_has_the_shape_of_its_dims(client, infer):
    for w in np.float32([[3], [4]]):
        assert_same(infer("scalar", {"x": PAIR, "w": w}), s=-w, y=PAIR * w)
    assert "expected [1]" in refusal(infer, "scalar", {"x": PAIR, "w": np.array(3, np.float32)})[1]
    assert shapes(client, "scalar") == [("x", [2]), ("w", [1]), ("y", [2]), ("s", [1])]


def test_tflite_by_the_names_in_its_signature(server, client, infer):
    w = np.float32([3])
    assert_same(infer("lite", {"pair": PAIR, "w": w}), product=PAIR * w, s=-w)
    assert "no output 'h'" in refusal(infer, "lite", {"pair": PAIR, "w": w}, ["h"])[1]
    assert shapes(client, "lite") == [("pair", [2]), ("w", [1]), ("s", [1]), ("product", [2])]
    assert config_of(server, "lite").platform == "tflite"


def test_a_request_may_override_an_optional_initializer(server, infer):
    x = floats(6)
    for more, shape in [({}, (2, 3)), ({"to": np.int64([6, 1])}, (6, 1))] * 2:
        assert_same(infer("override", {"x": x, **more}), y=-x.reshape(shape))
    assert [each.optional for each in config_of(server, "override").input] == [False, True]


def test_an_input_of_the_optional_type_across_workers(server, infer):
    for more in [{}, {"extra": PAIR}] * 2:
        assert_same(infer("optional", {"x": PAIR, **more}), y=len(more) - PAIR)
    assert [each.optional for each in config_of(server, "optional").input] == [False, True]


def test_dinfer_infer_leaves_an_optional_input_out(server, tmp_path):
    np.save(tmp_path / "x.npy", PAIR)
    for count in (1, 2):
        files = ",".join([f"{tmp_path}/x.npy"] * count)
        (y,) = command(f"infer optional --url {server.address} -d {files} --json").json["outputs"]
        assert y["data"] == (count - 1 - PAIR).tolist()


def test_a_config_with_no_tensors_is_completed(server, client, infer):
    config = config_of(server, "completed")
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (4, True)
    assert (config.input[0].dims, config.input[0].HasField("reshape")) == ([1], True)
    assert shapes(client, "completed") == [("x", [-1, 1]), ("y", [-1, 1])]
    assert_same(infer("completed", {"x": (x := floats(3, 1))}), y=-x)
    assert "expected [?, 1]" in refusal(infer, "completed", {"x": floats(3)})[1]


def test_parameters_and_platform(server):
    config = config_of(server, "completed")
    assert config.parameters["metadata"].string_value == NAMES
    assert (config.platform, config.backend) == ("onnxruntime_onnx", "onnxruntime")
    with by_grpc.InferenceServerClient(server.address) as client:
        assert client.get_model_metadata("completed").platform == "onnxruntime_onnx"


@pytest.mark.parametrize("name", RESHAPES)
def test_a_reshape_applies_both_ways(server, name):
    *_, given, inner = RESHAPES[name]
    x = np.arange(np.prod(given), dtype=np.float32).reshape(given)
    with dinfer.Client(server.address) as client:
        assert_same(client.infer(name, {"x": x}), y=x.reshape(inner).cumsum(-1).reshape(given))


def test_a_timeout_is_ignored(infer):
    assert_same(infer("listed", {"x": X}, timeout=1), a=abs(X), z=-X)
    assert "timeout of 1e-06 s expired" in refusal(infer, "plain", {"x": X}, timeout=1)[1]


@pytest.mark.parametrize("model", ["queued", "queued_alone"])
def test_a_timeout_that_is_allowed_limits_only_the_queue(server, model):
    def ask(timeout):
        with by_grpc.InferenceServerClient(server.address) as client:
            return arrays_of(client.infer(model, tensors({"x": X}), timeout=timeout, client_timeout=60))

    def in_flight():
        with dinfer.Client(server.address) as client:
            return client.status()["gateway"]["requests_in_flight"]

    assert config_of(server, model).dynamic_batching.default_queue_policy.allow_timeout_override
    with ThreadPoolExecutor(2) as pool:
        with RemoteFaults(server.address) as faults:
            faults.add("execute", hang=True)
            running = pool.submit(ask, 1000)
            wait_until(lambda: any(call.stage == "execute" for call in faults.calls))
            patient = pool.submit(ask, None)
            assert "queue's timeout of 0.02 s expired" in refusal(ask, 20_000)[1]
            wait_until(lambda: in_flight() == 2)
        assert_same(running.result(), y=-X)
        assert_same(patient.result(), y=-X)


@pytest.mark.parametrize("data", [[[1, 2], [3, 4], [5, 6]], [[[1, 2, 3]], [4, [5], []], 6]])
def test_json_data_may_be_nested_in_any_way(server, data):
    def post(model, data):
        body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 3], "data": data}]})
        return fetch(server.http_address, "POST", f"/v2/models/{model}/infer", body)

    assert json.loads(post("listed", data).body)["outputs"][0]["data"] == [1, 2, 3, 4, 5, 6]
    assert post("listed", [data, 7]).status == post("plain", data).status == 400


def test_an_unknown_model_or_version(client, infer):
    for call, *arguments in [
        (infer, "absent", {"x": X}),
        (client.get_model_metadata, "absent"),
        (client.get_model_config, "absent"),
        (client.get_inference_statistics, "absent"),
        (client.get_model_metadata, "listed", "9"),
    ]:
        assert refusal(call, *arguments)[1].startswith("Request for unknown model")
