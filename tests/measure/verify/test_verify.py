import shlex
import weakref
from dataclasses import replace

import numpy as np
import onnx
import pytest

import dinfer
from dinfer.backend import registry
from dinfer.errors import BackendError, InputError, UsageError
from dinfer.ir.graph import BOUNDARY_INPUTS, Quantization, State, TensorInfo, Weight
from dinfer.measure.verify.bounds import Bounds
from dinfer.measure.verify.compare import compare, first_valid
from dinfer.measure.verify.sides import make_sides
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.runner import Runner
from dinfer.testing import inject
from tests.measure.verify.planted import planted, printed, statuses, swapping, verify
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, tflite_file, tflite_graph, tflite_layer

CHAIN = """(float[2, 8] x) => (float[2, 8] y) {
    [product] a = MatMul(x, w)
    [wave] b = Sin(a)
    [total] c = Add(b, a)
    [squash] y = Tanh(c)
}"""


@pytest.fixture
def chain(tmp_path):
    return onnx_file(tmp_path, CHAIN, w=floats(8, 8))


def test_engines_that_agree_pass(chain):
    report = verify(chain, "--stages", 2)
    assert (report["passed"], report["first"], report["stages"]) == (True, None, 2)
    assert {(x["backend"], x["against"], x["status"]) for x in report["layers"]} == {
        ("onnxruntime", "reference", "within")
    }
    assert [tensor["status"] for tensor in report["outputs"] + report["cut"]] == ["within", "within"]
    assert "Random inputs, seed 0: x [2, 8]" in printed(chain).stdout


def test_a_planted_error_is_named_and_does_not_spread(chain):
    with planted("onnxruntime", swapping("wave", "onnx.Cos")):
        report, text = verify(chain), printed(chain).stdout
        assert verify(chain, "--tolerance", 10)["passed"]
    assert statuses(report) == {"product": "within", "wave": "beyond", "total": "within", "squash": "within"}
    assert (report["first"], report["outputs"][0]["status"]) == ("wave", "beyond")
    assert "First out of tolerance: wave (onnx.Sin)" in text


def test_the_first_is_not_the_worst_and_ten_are_listed(tmp_path):
    layers = " ".join(f"[add{n}] t{n + 1} = Add(t{n}, c{n})" for n in range(12))
    constants = {f"c{n}": np.float32((-1) ** n * (n + 1) / 1000) for n in range(12)}
    path = onnx_file(tmp_path, f"(float[64] t0) => (float[64] t12) {{ {layers} }}", **constants)
    with planted("onnxruntime", lambda _graph, layer: replace(layer, op="onnx.Sub")):
        lines = printed(path).stdout.splitlines()
    assert [line.split()[1] for line in lines if " Add " in line] == [f"add{n}" for n in range(11, 1, -1)]
    assert lines[-1] == "FAILED. 'add0' is the first layer out of tolerance, of 12 in all."


def test_the_repro_shows_the_fault_again_and_runs_on_the_engine(chain, tmp_path, monkeypatch):
    folder, x = tmp_path / "bug report", floats(2, 8, seed=5)
    np.save(tmp_path / "x.npy", x)
    with planted("it's", swapping("wave", "onnx.Cos")):
        report = verify(chain, "-c", "it's=onnxruntime", "-d", tmp_path / "x.npy", "--save-repro", folder)
        monkeypatch.chdir(folder)
        assert (folder / "command.txt").read_text() == report["repro"]["command"] + "\n"
        again = verify(*shlex.split(report["repro"]["command"])[2:])
    assert again["layers"] == [report["layers"][1]]
    assert report["inputs"]["seed"] is None

    onnx.checker.check_model("layer.onnx", full_check=True)
    inputs, expected, actual = (dict(np.load(f"{name}.npz")) for name in ("inputs", "expected", "actual"))
    assert_close(inputs, [x @ floats(8, 8)])
    assert_close(expected, own_engine(folder / "layer.onnx", inputs))
    assert_close(actual, [np.cos(inputs["a"])])
    with pytest.raises(UsageError, match="new or empty folder"):
        verify(chain, "--save-repro", folder)


def test_a_fault_of_fusion_shows_end_to_end(chain):
    with planted(
        "onnxruntime", lambda graph, x: len(graph.layers) > 1 and swapping("wave", "onnx.Cos")(graph, x)
    ):
        report = verify(chain)
    assert set(statuses(report).values()) == {"within"}
    assert "'y' is out of tolerance, though no layer is alone" in report["problem"]


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_a_fault_at_a_cut_shows_against_the_uncut_model(chain, against):
    def spoil(graph, layer):
        return graph.details[BOUNDARY_INPUTS] and swapping("squash", "onnx.Sigmoid")(graph, layer)

    arguments = (chain, "-c", "onnxruntime", "--against", against, "--stages", 2)
    assert verify(*arguments)["passed"]
    with planted("onnxruntime", spoil):
        assert "changes when the model is cut" in verify(*arguments)["problem"]


def test_a_layer_that_either_side_refuses_is_skipped_with_the_reason(chain):
    for sides in (("-c", "mock"), ("-c", "reference", "--against", "mock")):
        report = verify(chain, *sides)
        assert report["passed"]
        assert [name for name, status in statuses(report).items() if status != "skipped"] == ["total"]
        assert report["layers"][0]["reason"].startswith("mock refuses it: it supports only Add")
    assert "though 3 went uncompared" in printed(chain, "-c", "mock").stdout


@pytest.mark.parametrize("backends", ["litert", "litert,reference", "litert,onnxruntime"])
def test_it_fails_if_the_backend_took_no_layer(chain, backends):
    report = verify(chain, "-c", backends)
    assert report["problem"] == "No layer was compared on litert."
    assert report["outputs"][0]["reason"] == "litert has no layer in the plan"


@pytest.mark.parametrize("flags", [("-c", "mock"), ("-c", "onnxruntime", "--against", "mock")])
def test_no_layer_is_blamed_for_an_absent_backend(chain, flags):
    with inject("mock") as faults:
        faults.add("discovery", error="persistent", message="no such device")
        with pytest.raises(BackendError, match=r"^The backend 'mock' could not be used: .*no such device"):
            verify(chain, *flags)


@pytest.mark.parametrize("flag", ["-c", "--against"])
def test_auto_is_no_side(chain, flag):
    with pytest.raises(UsageError, match="Name the backends"):
        verify(chain, flag, "auto")


def test_it_does_not_compare_a_backend_with_itself(tmp_path):
    path = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { y = Sin(x) }")
    with pytest.raises(UsageError, match="Both sides would run on 'reference'"):
        verify(path, "-c", "reference")
    assert verify(path, "-c", "reference", "--stages", 2)["problem"].startswith("Nothing was compared")


@pytest.mark.parametrize("stage", ["compile", "execute"])
def test_a_failing_backend_is_not_replaced(chain, stage):
    with inject("onnxruntime") as faults:
        faults.add(stage, error="persistent", message="it broke")
        report = verify(chain)
    assert set(statuses(report).values()) == {"failed"}
    assert "it broke" in report["failure"]


def test_the_layer_that_keeps_a_model_from_loading_is_named(chain, tmp_path):
    def spoil(_graph, layer):
        if layer.name == "total":
            raise BackendError("no such kernel")

    with planted("onnxruntime", spoil):
        report = verify(chain, "--save-repro", tmp_path / "repro")
    assert statuses(report) == {"product": "within", "wave": "within", "total": "failed", "squash": "within"}
    assert {file.stem for file in (tmp_path / "repro").iterdir()} == {
        "layer",
        "inputs",
        "expected",
        "command",
    }


def test_layers_that_were_never_reached_pass_only_if_the_outputs_are_judged(tmp_path):
    text = """(float[64] x) => (uint8[64] y) {
        [first] a = Tanh(x)
        [second] b = Neg(a)
        [wave] c = Sin(b)
        [end] y = QuantizeLinear(c, scale, zero)
    }"""
    path = onnx_file(tmp_path, text, scale=np.float32(0.01), zero=np.uint8(128))

    def fail_alone(graph, layer):
        if graph.layers == (layer,) and layer.name == "second":
            raise BackendError("not alone")

    with planted("reference", fail_alone), planted("onnxruntime", swapping("wave", "onnx.Cos")):
        report = verify(path)
    assert report["problem"].startswith("Nothing checks 'wave'")


def test_a_quantized_group_is_one_layer_even_in_a_residual_block(tmp_path):
    text = """(uint8[4, 8] x) => (uint8[4, 8] y) {
        [open] a = DequantizeLinear(x, scale, zero)
        [unpack] weights = DequantizeLinear(packed, scale, zero)
        [product] b = MatMul(a, weights)
        [relu] c = Relu(b)
        [close] d = QuantizeLinear(c, scale, zero)
        [reopen] e = DequantizeLinear(d, scale, zero)
        [total] f = Add(e, a)
        [end] y = QuantizeLinear(f, scale, zero)
    }"""
    packed = np.random.default_rng(0).integers(100, 156, (8, 8), np.uint8)
    path = onnx_file(tmp_path, text, scale=np.float32(0.013), zero=np.uint8(128), packed=packed)
    with planted("onnxruntime", swapping("total", "onnx.Sub")):
        report = verify(path)
    assert [(layer["name"], layer["with"], layer["status"]) for layer in report["layers"]] == [
        ("open", [], "within"),
        ("product", ["open", "unpack", "relu", "close"], "within"),
        ("reopen", [], "within"),
        ("total", ["open", "reopen", "end"], "beyond"),
    ]
    assert report["layers"][3]["outputs"][0]["difference"]["steps"] > 100


def test_one_step_is_allowed_and_a_quantized_output_is_judged_only_on_request(tmp_path):
    def info(name, zero=0):
        return TensorInfo(name, np.dtype("int8"), (64,), Quantization((0.5,), (zero,)))

    def off_by(steps):
        def wrap(backend):
            real = backend.compile
            backend.compile = lambda graph: real(
                replace(graph, tensors={**graph.tensors, "y": info("y", steps)})
            )
            return backend

        return registry.wrapping("litert", wrap)

    graph = tflite_graph("x", "y", [tflite_layer("RELU", "x", "y")], {"x": info("x"), "y": info("y")})
    path = tflite_file(tmp_path, graph)
    with off_by(1):
        (output,) = (report := verify(path))["outputs"]
        assert (report["passed"], output["status"]) == (True, "unjudged")
        assert (output["difference"]["steps"], output["difference"]["largest"]) == (1, 0.5)
        assert verify(path, "--tolerance-steps", 0)["first"] == "y"
        assert [verify(path, "--output-tolerance", share)["passed"] for share in (0.001, 0.1)] == [
            False,
            True,
        ]
    with off_by(2):
        assert verify(path)["first"] == "y"


def test_what_a_layer_leaves_in_the_state_is_compared(tmp_path):
    layers = [tflite_layer("ADD", "x before", "y"), tflite_layer("MUL", "y y", "after")]
    graph = tflite_graph("x", "y", layers, dict.fromkeys(["x", "y", "before", "after"], (4,)))
    graph = replace(graph, state=(State("before", "after", Weight.of(floats(4))),))
    tested, trusted = make_sides(graph, "model", Runner().load, LoadSettings(), ["reference"])
    with planted("litert", swapping("after", "tflite.MAXIMUM")):
        report = compare(graph, *first_valid(graph, [{"x": floats(4)}], trusted), tested, trusted, Bounds())
    assert [layer.status for layer in report.layers] == ["within", "beyond"]
    assert report.outputs[0].used <= 1


def test_random_layers_sequences_and_strings(tmp_path):
    text = """(float[64] x, string[3] words) => (float[64] y, seq(float[64]) list, string[3] longer) {
        [noise] r = RandomUniformLike(x)
        [gather] both = SequenceConstruct(x, r)
        [pick] p = SequenceAt(both, one)
        [wave] y = Sin(p)
        [keep] list = SequenceConstruct(x)
        [join] longer = StringConcat(words, words)
    }"""
    report = verify(onnx_file(tmp_path, text, one=np.int64(1)))
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert report["passed"]
    assert "it is random" in layers["noise"]["reason"]
    assert "no tensor" in layers["keep"]["reason"]
    assert (layers["gather"]["with"], layers["gather"]["status"]) == (["pick"], "within")
    assert layers["join"]["status"] == "within"
    assert [output["reason"] for output in report["outputs"]] == ["it is random", "it is not a tensor", None]


def test_random_inputs_are_seeded_and_become_tamer_until_they_are_valid(tmp_path):
    text = """(float[n, 8] x, int64[n] ids) => (float[n, 8] y) {
        [root] a = Sqrt(x)
        [lookup] b = Gather(one_row, ids)
        [total] y = Add(a, b)
    }"""
    path = onnx_file(tmp_path, text, one_row=floats(1, 8))
    report = verify(path, "--shape", "x=30,8")
    assert report["inputs"] == {"seed": 0, "shapes": {"x": [30, 8], "ids": [30]}}
    assert report["passed"]
    assert report == verify(path, "-s", "30,8:30")
    assert report["layers"] != verify(path, "--shape", "x=30,8", "--seed", 1)["layers"]
    with pytest.raises(InputError, match="They are random; give real ones with -d"):
        verify(onnx_file(tmp_path, text, one_row=floats(0, 8)))


def test_nan_on_both_sides_is_not_agreement(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([-1, -2]))
    path = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { y = Sqrt(x) }")
    assert verify(path, "-d", tmp_path / "x.npy")["problem"] == "No layer was compared on onnxruntime."


def test_only_live_values_are_kept(tmp_path, monkeypatch):
    layers = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(30))
    path = onnx_file(tmp_path, f"(float[4] t0) => (float[4] t30) {{ {layers} }}")
    run, made, alive = dinfer.Model.run, [], []

    def watched(model, inputs):
        outputs = run(model, inputs)
        made.extend(map(weakref.ref, outputs.values()))
        alive.append(sum(array() is not None for array in made))
        return outputs

    monkeypatch.setattr(dinfer.Model, "run", watched)
    assert verify(path)["passed"]
    assert len(made) == 62
    assert max(alive) <= 7  # two of the whole model, two of this layer, and three around the last


def test_names_stay_text(tmp_path):
    model = onnx.load(path := onnx_file(tmp_path, CHAIN, w=floats(8, 8)))
    model.graph.node[1].name = name = "[red]\x1b[2J\nPassed."
    onnx.save(model, path)
    with planted("onnxruntime", swapping(name, "onnx.Cos")):
        text = printed(path).stdout
    assert "[red]\\x1b[2J\\nPassed." in text
    assert "\x1b" not in text
