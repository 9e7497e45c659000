"""What holds for the optimizer as a whole: its switch, its record, hints, state and time."""

import json
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import dinfer
from dinfer.backend.evaluator import Evaluator
from dinfer.cli.main import app
from dinfer.compiler.passes import Optimization, optimize
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import State, Weight
from tests.compiler.passes.cases import int32, int64, onnx_case, op, ops, ops_after, plan_of, tflite_case
from tests.support import corpus
from tests.support.models import floats, minilm, ops_of, tflite_graph

BLOCK = "p = Pad(x, pads) c = Conv(p, w) n = BatchNormalization(c, k, k, k, k) i = Identity(n) y = Relu(i)"


@pytest.fixture
def block(tmp_path):
    constants = {"pads": int64(0, 0, 1, 1, 0, 0, 1, 1), "w": floats(2, 2, 3, 3), "k": abs(floats(2))}
    return onnx_case(tmp_path, "float[1, 2, 4, 4] x", BLOCK, **constants)


def optimized(graph, **settings):
    return optimize(graph, Evaluator(), Optimization(**settings))[0]


def command(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_plan_says_what_was_rewritten(block):
    plan = json.loads(command(block, "--json"))
    assert plan["rewrites"] == [
        {"rewrite": "remove identities", "layers": ["i"]},
        {"rewrite": "fold pads", "layers": ["p", "c"]},
        {"rewrite": "fold batch norms", "layers": ["c", "n"]},
    ]
    origins = {layer["name"]: layer["origins"] for layer in plan["partitions"][0]["layers"]}
    assert origins == {"c": ["p", "c", "n"], "y": []}
    assert "fold batch norms" in command(block)
    assert "p, c, n" in command(block, "--layers")


def test_the_flags_choose_the_passes(block):
    plain = json.loads(command(block, "--json", "--no-optimize"))
    assert (plain["rewrites"], len(plain["partitions"][0]["layers"])) == ([], 5)
    assert {"rewrite": "reduce to fp16", "layers": ["c", "y"]} in json.loads(
        command(block, "--json", "--fp16")
    )["rewrites"]
    with pytest.raises(dinfer.Error, match=r"fp16 .* turned off"):
        dinfer.load(block, optimize=False, fp16=True)


@pytest.mark.parametrize("stages", [1, 4])
def test_a_model_with_dead_layers_runs_unoptimized(tmp_path, stages):
    onnx_path = onnx_case(tmp_path, "float[2] x", "a = Sin(x) b = Neg(a) c = Neg(w) y = Abs(x)", w=floats(2))
    layers = ops("a = SIN x; b = NEG a; c = NEG w; y = ABS x")
    for path in (onnx_path, tflite_case(tmp_path, {"x": (2,)}, layers, w=floats(2))):
        assert ops_after(path, optimize=False, stages=stages).lower() == "sin neg neg abs"


@pytest.mark.parametrize("name", ["microwakeword_okay_nabu_int8.tflite", "silero_vad_if.onnx"])
def test_a_published_model_runs_the_same_unoptimized(name):
    with (
        dinfer.load(corpus.path(name), optimize=False, stages=2) as plain,
        dinfer.load(corpus.path(name)) as model,
    ):
        assert len(plain.plan.graph.layers) > len(model.plan.graph.layers)
        for seed in range(3):
            inputs = corpus.random_inputs(name, model.inputs, seed)
            np.testing.assert_equal(model.run(inputs, sequence=1), plain.run(inputs, sequence=1))


@pytest.mark.parametrize(
    ("hints", "expected"),
    [
        (dict.fromkeys("pcn", "mock"), [("Conv", "mock"), ("Relu", None)]),
        ({"p": "mock"}, [("Pad", "mock"), ("Conv", None), ("Relu", None)]),
        ({"p": "a", "c": "a", "n": "b"}, [("Conv", "a"), ("BatchNormalization", "b"), ("Relu", None)]),
    ],
)
def test_hints_are_kept_and_never_mixed(block, hints, expected):
    graph = read_model(block)
    graph = graph.with_layers(replace(layer, hint=hints.get(layer.name)) for layer in graph.layers)
    assert [(layer.op_type, layer.hint) for layer in optimized(graph).layers] == expected


def test_equal_layers_with_other_hints_are_not_merged(tmp_path):
    graph = read_model(onnx_case(tmp_path, "float[2] x", "a = Sin(x) b = Sin(x) c = Sin(x) y = Sum(a, b, c)"))
    graph = graph.with_layers(replace(x, hint="mock") if x.name == "b" else x for x in graph.layers)
    assert [(x.name, x.origins) for x in optimized(graph).layers] == [("a", ("a", "c")), ("b", ()), ("y", ())]


def test_readers_of_state_are_not_moved_past_the_layer_that_updates_it():
    layers = ops("before = TRANSPOSE h swap; o = RNN x w w b h; after = TRANSPOSE h swap")
    layers += ops("back = TRANSPOSE before swap; s = SUB back o; y = MAXIMUM s after")
    shapes = dict.fromkeys("x h before o after back s y".split(), (2, 2))
    graph = tflite_graph("x", "y", layers, shapes, w=floats(2, 2), b=floats(2), swap=int32(1, 0))
    graph = replace(graph, state=(State("h", "h", Weight.of(np.zeros((2, 2), np.float32))),))
    assert optimized(graph) is graph


def test_a_new_name_does_not_repeat_one_inside_a_body(tmp_path):
    branch = '() => (float[] o) { "b/shape" = Neg(b) o = Abs("b/shape") }'
    layers = f"b = Transpose(x) y = If<then_branch = t {branch}, else_branch = e {branch}>(yes)"
    assert (
        "transposes to reshapes" in plan_of(onnx_case(tmp_path, "float[1, 4] x", layers, yes=True)).rewrites
    )


def chain(count):
    """Reshapes that all merge into one, then a transpose that moves past all the other layers."""
    layers = [op(f"t{n + 1} = RESHAPE t{n} {'wide' if n % 2 else 'tall'}") for n in range(count // 2)]
    layers.append(op(f"u0 = TRANSPOSE t{count // 2} swap"))
    layers += [op(f"u{n + 1} = SIN u{n}") for n in range(count // 2)]
    layers.append(op(f"y = TRANSPOSE u{count // 2} swap"))
    shapes = {x.name: (3, 4) if x.inputs[-1] == "wide" or x.name == "y" else (4, 3) for x in layers}
    constants = {"tall": int32(4, 3), "wide": int32(3, 4), "swap": int32(1, 0)}
    return tflite_graph("t0", "y", layers, {"t0": (12,), **shapes}, **constants)


def test_time_is_linear_in_the_layers():
    seconds = []
    for count in (2_000, 20_000):
        graph, start = chain(count), time.process_time()
        result = optimized(graph)
        seconds.append(time.process_time() - start)
        assert Counter(ops_of(result.layers)) == {"RESHAPE": 1, "SIN": count // 2}
    assert seconds[1] < 30 * seconds[0]  # 10 if linear, 100 if quadratic


def fused_by_onnxruntime(graph, folder):
    get_dialect("onnx").write(graph, folder / "given.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(folder / "given.onnx", options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.mark.parametrize(
    "name", ["MiniLM", "retinaface_qdq_int8.onnx", "st_mobilenet_v2_035_f32.onnx", "ultraface_rfb_320.onnx"]
)
def test_onnxruntime_fuses_all_that_it_did(name, tmp_path):
    graph = read_model(minilm() if name == "MiniLM" else corpus.path(name))
    assert fused_by_onnxruntime(optimized(graph), tmp_path) <= fused_by_onnxruntime(graph, tmp_path)
