"""What a version must pass before it takes requests, for each kind of model."""

import io
import json

import numpy as np
import pytest
import tritonclient.grpc as triton

import dinfer
from dinfer import timers
from dinfer.testing import RemoteFaults
from tests.support.engines import own_engine
from tests.support.models import onnx_model
from tests.support.pipelines import add_ensemble, add_python_model, ensemble, step
from tests.support.processes import wait_until
from tests.support.repositories import counter, npy, put
from tests.support.sequence_models import control, sequences, state
from tests.support.triton import listed, refusal

X = np.float32([[1, 2, 3, 4]])
CHECK = "checks: [{inputs: x.npy, outputs: y.npy}]"
VECTORS = listed("input", "x", -1) + listed("output", "y", -1)


@pytest.fixture(scope="module")
def served(shared):
    with (
        triton.InferenceServerClient(address := shared.load().address) as other,
        dinfer.Client(address) as own,
    ):
        shared.address, shared.triton, shared.client = address, other, own
        yield shared


def graph(layers, tensors="(float[n, 4] x) => (float[n, 4] y)", **constants):
    return onnx_model(f"{tensors} {{ {layers} }}", **constants).SerializeToString()


def scaled(factor):
    return graph("y = Mul(x, w)", w=np.float32(factor))


def warm_up(*inputs, more="batch_size: 1"):
    """Each input is its name, its dims, its data, and perhaps its type."""

    def entry(name, dims, data, kind="FP32"):
        return f'inputs {{ key: "{name}" value {{ data_type: TYPE_{kind} dims: {dims} {data} }} }}'

    maps = [entry(*each) for each in inputs]
    return f'\nmodel_warmup {{ name: "w" {more} {" ".join(maps)} }}\n'


def load(served, name, files=None):
    put(served.folder / name, files or {})
    served.triton.load_model(name)
    return served.triton.get_model_metadata(name).versions


def held_back(served, name, files=None):
    code, text = refusal(load, served, name, files)
    assert code == "FAILED_PRECONDITION", text
    return text


def test_checks_hold_at_a_first_load_follow_their_files_and_quote_no_value(served):
    files = {"1/model.onnx": scaled(7.77), "dinfer.yaml": CHECK, "x.npy": npy(X)}
    assert held_back(served, "m", files) == "The check file y.npy is missing, or is not a regular file."
    (y,) = own_engine(served.folder / "m/1/model.onnx", {"x": X})
    assert held_back(served, "m", {"y.npy": npy(y * 1.01)}) == (
        "It fails check 1 (x.npy): The output 'y' differs from y.npy: "
        "4 of 4 values are off, by up to 0.0099 of the peak, where 0.001 is allowed."
    )
    assert held_back(served, "m", {"y.npy": npy(y * np.nan)}).endswith("on both sides in 4 of 4 places.")
    assert held_back(served, "m", {"y.npy": npy(y[:, :3])}).endswith("what y.npy holds does not fit that.")
    as_text = {"dinfer.yaml": CHECK.replace("y.npy", "y.txt"), "y.txt": "7.77 secret 1 2"}
    assert "secret" not in held_back(served, "m", as_text)
    loose = {"y.npy": npy(y * 1.01), "dinfer.yaml": CHECK.replace("}", ", tolerance: 0.02}")}
    assert load(served, "m", loose) == ["1"]
    assert "check 1" in held_back(served, "m", {"2/model.onnx": scaled(3)})
    assert load(served, "m", {"2/y.npy": npy(3 * X)}) == ["2"]
    assert served.triton.get_inference_statistics("m").model_stats[0].inference_count == 0


def test_a_check_has_the_names_and_shapes_that_clients_see(served):
    model = graph("s = Add(a, b) d = Sub(a, b)", "(float[n] a, float[n] b) => (float[n] s, float[n] d)")
    tensors = [
        listed("input" if name < "c" else "output", name, 1, "reshape { shape: [] }") for name in "absd"
    ]
    np.savez(inputs := io.BytesIO(), b=np.float32([[1], [2]]), a=np.float32([[5], [7]]))
    files = {
        "1/model.onnx": model,
        "config.pbtxt": "max_batch_size: 4" + "".join(tensors),
        "dinfer.yaml": "checks: [{inputs: checks/in.npz, outputs: checks/out.json}]",
        "checks/in.npz": inputs.getvalue(),
    }
    assert "'s', 'd', but names 'sum'" in held_back(
        served, "pair", files | {"checks/out.json": '{"sum": [1]}'}
    )
    assert "'d' differs" in held_back(served, "pair", {"checks/out.json": '{"s": [6, 9], "d": [-4, -5]}'})
    assert load(served, "pair", {"checks/out.json": '{"d": [[4], [5]]}'}) == ["1"]


def test_made_up_inputs_count_against_a_version_only_if_the_serving_one_answers_them(served):
    def version(number, layers, *tensors, **constants):
        return {f"{number}/model.onnx": graph(layers, *tensors, **constants)}

    nan, fails, rows = "m = Neg(x) y = Sqrt(m)", "y = Reshape(x, to)", np.int64([3, 4])
    assert load(served, "up", version(1, nan)) == ["1"]
    assert load(served, "up", version(2, nan)) == ["2"]
    assert load(served, "up", version(3, fails, to=rows)) == ["3"]
    assert load(served, "up", version(4, fails, to=rows)) == ["4"]
    assert load(served, "up", version(5, "y = Neg(x)")) == ["5"]
    assert held_back(served, "up", version(6, fails, to=rows)).startswith(
        "It fails on made-up inputs, which version 5 answers: "
    )
    renamed = version(6, nan.replace("y", "z"), "(float[n, 4] x) => (float[n, 4] z)")
    assert held_back(served, "up", renamed) == (
        "Its output 'z' is nothing but NaN on made-up inputs, which version 5 answers with numbers."
    )
    assert "version 5 answers" in held_back(served, "up", version(6, nan))
    more = "(float[n, 4] x) => (float[n, 4] y, float[n, 4] added)"
    assert load(served, "up", version(6, "y = Neg(x) added = Sqrt(y)", more)) == ["6"]
    assert served.triton.get_inference_statistics("up").model_stats[0].inference_count == 0
    assert load(served, "up", version(6, nan, "(float[n, 5] x) => (float[n, 5] y)")) == ["6"]
    assert load(served, "up", version(7, "y = Neg(x)")) == ["7"]
    vouched = {"dinfer.yaml": CHECK, "x.npy": npy(-X * X), "y.npy": npy(X)}
    assert load(served, "up", version(8, nan) | vouched) == ["8"]


def test_a_trial_leaves_the_sequences_of_the_serving_version_alone(served, tmp_path):
    def add():
        return served.client.infer("sum", {"x": np.float32([1])}, sequence="s")["y"].item()

    load(served, "sum", {"1/model.tflite": counter(tmp_path, 100), "dinfer.yaml": "max_sequences: 1"})
    assert add() == 101
    assert "nothing but NaN" in held_back(served, "sum", {"2/model.tflite": counter(tmp_path, np.nan)})
    assert add() == 102
    with RemoteFaults(served.address) as faults:
        faults.add("execute", crash=True, input_holds=np.float32(np.random.default_rng(0).random()))
        assert "crashed each time" in held_back(served, "sum", {"2/model.tflite": counter(tmp_path, 200)})
    assert add() == 103


def test_a_warm_up_gives_a_graph_its_batch_and_its_control_inputs(served):
    tensors = "max_batch_size: 4" + listed("input", "x", 4) + listed("output", "y", 4)
    third_row = graph("p = Gather(x, row) y = Add(x, p)", row=np.int64(2))
    config = tensors + warm_up(("x", 4, "random_data: true"), more="batch_size: 2")
    text = held_back(served, "batch", {"1/model.onnx": third_row, "config.pbtxt": config})
    assert text.startswith("It fails its model_warmup 'w': ")
    assert load(served, "batch", {"config.pbtxt": config.replace("batch_size: 2", "batch_size: 3")}) == ["1"]

    model = graph(
        "g = Gather(x, start) y = Add(h, g) h_next = Identity(y)",
        "(float[4] x, float[1] h, int32[1] start) => (float[1] y, float[1] h_next)",
    )
    config = listed("input", "x", 4) + listed("output", "y", 1)
    config += sequences(state("h", 1, 1), control("start", "START", "int32_false_true: [0, 1]"))
    zeros = "zero_data: true"
    config += warm_up(("x", 4, zeros), ("h", 1, zeros), ("start", 1, 'input_data_file: "start"', "INT32"))
    files = {"1/model.onnx": model, "config.pbtxt": config, "warmup/start": np.int32(9).tobytes()}
    assert held_back(served, "steps", files).endswith("'w': The model refused the request's values.")
    assert "takes 4 bytes, but it has 2" in held_back(served, "steps", {"warmup/start": b"\0\0"})
    assert load(served, "steps", {"warmup/start": np.int32(3).tobytes()}) == ["1"]


RECORDER = """
import json, os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            seen = {each.name(): each.as_numpy().astype(str).tolist() for each in request.inputs()}
            with open(%r, "a") as file:
                print(json.dumps([os.getpid(), seen]), file=file)
            sender = request.get_response_sender()
            for word in pb_utils.get_input_tensor_by_name(request, "x").as_numpy()[0]:
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([[len(word)]]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def test_each_instance_of_a_decoupled_python_model_with_sequences_is_tried(served, tmp_path):
    config = 'backend: "python" max_batch_size: 2 instance_group { count: 2 }'
    config += "model_transaction_policy { decoupled: true }"
    config += listed("input", "x", 2, kind="STRING") + listed("output", "y", 1)
    flag = "int32_false_true: [0, 1]"
    config += sequences(control("s", "START", flag), control("e", "END", flag))
    words = "x", 2, 'input_data_file: "words"', "STRING"
    config += warm_up(words, ("e", 1, "zero_data: true", "INT32"), more="batch_size: 2 count: 3")
    config += warm_up(words, more="batch_size: 0")
    files = {
        "1/model.py": RECORDER % str(log := tmp_path / "log"),
        "config.pbtxt": config,
        "warmup/words": b"\2\0\0\0hi\0\0\0\0",
        "dinfer.yaml": "checks: [{inputs: x.json, outputs: y.npy}]",
        "x.json": '[["a", "bcd"]]',
        "y.npy": npy(np.float32([[1], [3]])),
    }
    assert load(served, "words", files) == ["1"]
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    lines = [(pid, seen) for pid, seen in lines if seen["s"] == [["1"]]]  # the rest fill empty slots
    warm, check = ({"x": [x], "s": [["1"]], "e": [[e]]} for x, e in ((["hi", ""], "0"), (["a", "bcd"], "1")))
    by_instance = [[seen for own, seen in lines if own == pid] for pid in {pid for pid, _ in lines}]
    assert by_instance == [[warm] * 6 + [check]] * 2


def test_a_script_s_error_about_a_check_is_quoted_only_in_the_log(served, caplog):
    add_python_model(served.folder, "telling", VECTORS, "y = {}[f'word{x[0]}']")
    files = {"dinfer.yaml": CHECK, "x.npy": npy(np.float32([4321])), "y.npy": npy(X[0])}
    assert held_back(served, "telling", files).endswith("failed in execute: KeyError. The log may say more.")
    assert "word4321" not in str(served.client.status())
    wait_until(lambda: "word4321" in caplog.text)


MOODY = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()
        with open(%r, "a") as file:
            file.write("%d")
        y = %s
        if y is None:
            error = pb_utils.TritonError("No such key.", pb_utils.TritonError.NOT_FOUND)
            return [pb_utils.InferenceResponse(error=error)]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])]
"""


def test_a_script_gets_made_up_inputs_unless_its_checks_are_empty(served, tmp_path, shorten):
    def version(number, y):
        return {f"{number}/model.py": MOODY % (str(log), number, y)}

    def runs():
        """The versions that have run since the last call."""
        seen = log.read_text()
        log.write_text("")
        return seen

    (log := tmp_path / "log").touch()
    void = graph("y = Mul(x, w)", "(float[n] x) => (float[n] y)", w=np.float32("nan"))
    spoilt = {"config.pbtxt": ensemble(VECTORS, step("moody", "x", "y=t"), step("void", "x=t", "y"))}
    put(served.folder, {"void.onnx": void})
    load(served, "moody", version(1, "x") | {"config.pbtxt": 'backend: "python"' + VECTORS})
    load(served, "around", {"config.pbtxt": ensemble(VECTORS, step("moody", "x", "y"))})
    assert runs() == ""
    assert "nothing but NaN" in held_back(served, "around", spoilt)
    assert runs() == "11"
    assert held_back(served, "moody", version(2, "x * np.nan")) == (
        "Its output 'y' is nothing but NaN on made-up inputs, which version 1 answers with numbers."
    )
    assert held_back(served, "moody", version(2, "{}['secret']")).endswith(
        "which version 1 answers: The Python model 'moody' failed in execute: KeyError. The log may say more."
    )
    assert runs() == "2121"
    shorten(timers.SCRIPT_TRIAL, 0.3)
    assert "within 0.3 s. To skip" in held_back(served, "moody", version(2, "time.sleep(1)"))
    assert "1" not in runs()
    shorten(timers.SCRIPT_TRIAL, 60)

    assert load(served, "moody", version(2, "x") | {"dinfer.yaml": "checks: []"}) == ["2"]
    load(served, "around", spoilt)
    assert load(served, "moody", version(3, "None") | {"dinfer.yaml": ""}) == ["3"]
    assert runs() == "3"
    assert load(served, "moody", version(4, "None")) == ["4"]
    assert runs() == "43"


def test_an_ensemble_is_checked_and_is_compared_with_its_serving_version(served):
    def through(model):
        tensors = listed("input", "x", [-1, 4]) + listed("output", "y", [-1, 4])
        return {"config.pbtxt": ensemble(tensors, step(model, "x", "y"))}

    put(served.folder, {"twice/1/model.onnx": scaled(2), "spoilt/1/model.onnx": scaled(np.nan)})
    assert load(served, "flow", through("twice")) == ["1"]
    assert "NaN on made-up inputs, which its earlier load" in held_back(served, "flow", through("spoilt"))
    files = through("twice") | {"dinfer.yaml": CHECK, "x.npy": npy(X), "y.npy": npy(X)}
    assert "check 1" in held_back(served, "flow", files)
    np.testing.assert_array_equal(served.client.infer("flow", {"x": X})["y"], 2 * X)
    assert load(served, "flow", {"y.npy": npy(2 * X)}) == ["1"]


def test_at_the_start_a_check_may_call_a_model_that_is_loaded_later(ray_address, tmp_path, caplog):
    add_python_model(tmp_path, "a_caller", VECTORS, 'y = call("flow", x)')
    put(tmp_path / "a_caller", {"dinfer.yaml": CHECK, "x.npy": npy(X[0]), "y.npy": npy(-X[0])})
    add_ensemble(tmp_path, "flow", ensemble(VECTORS, step("negate", "x", "y")))
    put(tmp_path, {"negate.onnx": graph("y = Neg(x)", "(float[n] x) => (float[n] y)")})
    with dinfer.serve(tmp_path, replicas=1) as server, dinfer.Client(server.address) as client:
        assert client.infer("a_caller", {"x": np.float32([5])})["y"] == [-5]
    assert "Cannot load" not in caplog.text
