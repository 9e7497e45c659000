"""`sequence_batching` against a model. The judge is a loop on onnxruntime that carries the state itself."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.backend import write_model
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.errors import ModelError
from dinfer.ir.dialects import get_dialect
from dinfer.loading import load_graph
from dinfer.options.model import LoadOptions
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wire.graphs import GraphDecoder, GraphEncoder
from dinfer.runtime.wiring import wire
from dinfer.serving.repository import Folder
from dinfer.serving.repository.contract import bind
from dinfer_workers.backends.onnxruntime.backend import _Session
from tests.support.engines import assert_close
from tests.support.models import floats, tflite_file, tflite_graph, tflite_layer
from tests.support.sequence_models import (
    BATCH,
    CASES,
    CONTROLLED,
    FROM_FILE,
    RAMP,
    ROW,
    SUM,
    ZEROS,
    Case,
    control,
    decoder,
    sequences,
    state,
)
from tests.support.triton import add_model, listed

FLAGS = "int32_false_true: [0, 1]"


def bound(folder):
    repository = Folder(folder)
    repository.scan()
    entry = repository.entry("m")
    (graph,) = repository.read(entry.versions[0]).values()
    return bind(graph, entry.configuration.listing)


def loaded(graph, saved=None, **options):
    settings = LoadSettings.of(LoadOptions(threads=1, **options))
    return load_graph(graph, "m", replace(settings, saved=saved))


def assert_follows(model, case, path):
    """Two sequences take turns."""
    judges = {1: case.loop(path), "other": case.loop(path)}
    for step, sequence in [(0, 1), (1, 1), (0, "other"), (2, 1), (1, "other"), (3, 1), (2, "other")]:
        inputs = case.inputs(step)
        answer, expected = model.run(inputs, sequence=sequence), judges[sequence](inputs)
        assert_close(answer, [expected[name] for name in answer])
        for array in answer.values():  # it belongs to the caller
            array[...] = b"" if array.dtype == object else 99


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_sequences_follow_a_loop_that_carries_the_state(tmp_path, name, stages):
    path = CASES[name].add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, stages=stages, fallback=False) as model:
        assert_follows(model, CASES[name], path)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("backend", ["reference", "openvino", "mock"])
@pytest.mark.parametrize("name", CASES)
def test_other_backends_follow_it_too(tmp_path, name, backend, stages):
    path = CASES[name].add_to(tmp_path, "m")
    backends = [backend, "onnxruntime"]
    options = {"mock.ops": "all"} if backend == "mock" else None
    with loaded(
        bound(tmp_path).graph, backends=backends, options=options, stages=stages, keep_slivers=True
    ) as model:
        assert_follows(model, CASES[name], path)
        assert not model.degraded
        keepers = {each.backend for each in model.plan.partitions if each.subgraph.state}
        lacks_a_layer = "attention" in name or (backend == "openvino" and "strings" in name)
        assert keepers == {backend} or lacks_a_layer


@pytest.mark.parametrize("name", CASES)
def test_without_the_optimizer(tmp_path, name):
    path = CASES[name].add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, optimize=False, stages=9) as model:
        assert_follows(model, CASES[name], path)


@pytest.mark.parametrize("name", ["cache", "strings", "also an output", "read after it is written"])
def test_a_fallback_keeps_the_state(tmp_path, monkeypatch, name):
    path = CASES[name].add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, backends=["onnxruntime", "reference"], stages=2) as model:
        monkeypatch.setattr(_Session, "_compute", lambda *_: 1 / 0)
        assert_follows(model, CASES[name], path)
        assert len(model.degraded) == len(model.plan.partitions)


def random_case(draw):
    """Any layer may read any state, and any value may be the next of one."""
    states = ["g", "h", "i"][: draw.randint(1, 3)]
    names, layers = ["x", "w", *states], []
    for index in range(draw.randint(4, 12)):
        op = draw.choice(["Add", "Add", "Sub", "Sin", "Tanh", "Identity", "Neg"])
        operands = [draw.choice(names[-3:]), *draw.sample(names, op in ("Add", "Sub"))]
        layers.append(f"t{index} = {op}({', '.join(operands)})")
        names.append(f"t{index}")
    following = {name: draw.choice(names[2:]) for name in states}
    shown = dict.fromkeys([names[-1], draw.choice(names[2:])])
    sides = ["x", *states], dict.fromkeys([*shown, *following.values()])
    inputs, outputs = (", ".join(f"float[1, 4] {name}" for name in side) for side in sides)
    return Case(
        f"({inputs}) => ({outputs}) {{ {' '.join(layers)} }}",
        "".join(listed("output", name, [1, 4]) for name in shown)
        + sequences(*(state(name, [1, 4], output=following[name]) for name in states)),
        dict.fromkeys(states, ZEROS),
        following=following,
        constants={"w": RAMP},
    )


@pytest.mark.parametrize("seed", range(20 * int(os.environ.get("DINFER_EFFORT", "1"))))
def test_random_models_in_random_plans(tmp_path, seed):
    case = random_case(draw := random.Random(seed))
    path = case.add_to(tmp_path, "m")
    backends = draw.choice(["onnxruntime", "mock,onnxruntime", "mock,reference"])
    options = {"stages": draw.randint(1, 6), "optimize": draw.random() < 0.7, "keep_slivers": True}
    with loaded(bound(tmp_path).graph, backends=backends, fallback=False, **options) as model:
        assert_follows(model, case, path)


def test_each_stage_holds_its_own_blocks_cache(tmp_path):
    case = decoder(30)
    path = case.add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, stages=3) as model:
        assert_follows(model, case, path)
        partitions = model.plan.partitions
    assert [len(each.subgraph.state) for each in partitions] == pytest.approx([20, 20, 20], abs=4)
    assert not {copy.name for each in partitions for copy in each.copies} & {
        name for state in model.plan.graph.state for name in (state.before, state.after)
    }


@pytest.mark.parametrize(
    ("layers", "stages"),
    [
        ("h_next = Tanh(x) a = Sin(h_next) b = Cos(a) y = Add(b, h)", 4),
        ("h_next = Add(x, h) a = Sin(h_next) b = Cos(a) y = Add(b, h)", 4),
        ("a = Add(x, h) b = Sin(a) h_next = Cos(b) y = Neg(h_next)", 2),
    ],
)
def test_only_the_layers_from_a_state_to_its_next_value_must_stay_together(tmp_path, layers, stages):
    case = replace(CASES["zero data"], text=f"{SUM.partition('{')[0]} {{ {layers} }}")
    path = case.add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, stages=4) as model:
        assert len(model.plan.stages) == stages
        assert_follows(model, case, path)


def test_a_cache_is_estimated_as_grown_or_as_given(tmp_path):
    decoder(1).add_to(tmp_path, "m")
    graph, typical = bound(tmp_path).graph, get_dialect("onnx").typical_shapes
    assert typical(graph, {"h0": (1, 1, 4)})["k0_next"] == (1, 129, 4)
    assert typical(graph, {"h0": (1, 1, 4), "k0": (1, 999, 4)})["k0_next"] == (1, 1000, 4)


def test_a_stage_is_charged_for_its_initial_state(tmp_path):
    size = 1 << 18
    text = f"""(float[1] x, float[{size}] h, float[{size}] g)
        => (float[1] y, float[{size}] h_next, float[{size}] g_next)
        {{ h_next = Add(h, x) a = ReduceMax(h_next) g_next = Add(g, a) y = ReduceMax(g_next) }}"""
    Case(text, sequences(state("h", [size]), state("g", [size])), {}).add_to(tmp_path, "m")
    graph = bound(tmp_path).graph
    with loaded(graph, stages=2) as model, dinfer.load(tmp_path / "m/1/model.onnx", stages=2) as plain:
        for stage, without in zip(model.plan.stages, plain.plan.stages, strict=True):
            assert stage.memory_bytes >= without.memory_bytes + 4 * size


@pytest.mark.parametrize("name", ["cache", "read after it is written"])
def test_a_plan_that_was_saved_for_the_bare_file_is_followed(tmp_path, name):
    case = CASES[name]
    path = case.add_to(tmp_path, "m")
    shapes = {name: value.shape for name, value in (case.inputs(0) | case.initial).items()}
    with dinfer.load(path, stages=2, shapes=shapes) as plain:
        saved = SavedPlan.of(plain.plan)
    with loaded(bound(tmp_path).graph, saved, shapes=shapes) as model:
        assert len(model.plan.stages) == 2
        assert_follows(model, case, path)


def test_a_saved_cut_through_state_is_refused(tmp_path):
    text = SUM.partition("{")[0] + "{ a = Add(x, h) y = Sin(a) h_next = Cos(y) }"
    with dinfer.load(replace(CASES["zero data"], text=text).add_to(tmp_path, "m"), stages=2) as plain:
        saved = SavedPlan.of(plain.plan)
    with pytest.raises(ModelError, match="cuts between layers that share the state 'h'"):
        loaded(bound(tmp_path).graph, saved)


@pytest.mark.parametrize("name", ["cache", "strings", "scalar"])
def test_the_first_value_reaches_a_worker_and_a_written_model(tmp_path, name):
    case = CASES[name]
    expected = case.loop(case.add_to(tmp_path, "m"))(inputs := case.inputs(0))
    graph = GraphDecoder().graph(GraphEncoder(digests=True).graph(bound(tmp_path).graph))
    write_model(graph, tmp_path / "written.onnx")
    with dinfer.load(tmp_path / "written.onnx") as model:
        answer = model.run(inputs)
    assert_close(answer, [expected[name] for name in answer])


def test_tuning_needs_no_controls_from_the_user(tmp_path):
    CONTROLLED.add_to(tmp_path, "m")
    with loaded(bound(tmp_path).graph, backends=["auto"], stages=2, tune_seconds=5) as model:
        assert model.run({"x": floats(1, 4)})["seen"].tolist() == [[1, 2.5, -3, 1]]
        assert all(stage.seconds for stage in model.plan.stages), model.plan.notes


def test_controls_take_the_models_shapes_and_are_hidden(tmp_path):
    text = """(float[1, 4] x, int32 start, float[n, m] end, string[1] id) => (float[1, 4] y) { y = Neg(x) }"""
    fields = (
        control("start", "START", "int32_false_true: [5, -1]"),
        control("end", "END", "fp32_false_true: [0, 1]"),
    )
    add_model(tmp_path, "m", text, sequences(*fields, control("id", "CORRID", "data_type: TYPE_STRING")))
    found = bound(tmp_path)
    assert list(found.contract.inputs) == ["x"]
    with loaded(found.graph) as model:
        assert wire(model.plan, "m")[0].stateful
    assert found.controls == (
        ("start", "start", "INT32", (), (b"\5\0\0\0", b"\xff" * 4)),
        ("end", "end", "FP32", (1, 1), (bytes(4), np.float32(1).tobytes())),
        ("id", "id", "BYTES", (1,), (b"", b"")),
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ROW + sequences(), "input 'h' is not listed"),
        (ROW + sequences(state("g", [1, 4])), "no input 'g' for a state"),
        (ROW + sequences(state("h", [1, 4], output="a")), "no output 'a' for a state"),
        (
            ROW + sequences(state("h", [1, 4], kind="INT32")),
            "'h' is FP32 in the model, but is listed as INT32",
        ),
        (ROW + sequences(state("h", [1, 5])), r"'h' is \[n, 4\] in the model, .* make it \[1, 5\]"),
        (BATCH + sequences(state("h", [1, 4])), r"make it \[1, 1, 4\]"),
        (ROW + sequences(state("h", [1, -1], [1, 5])), r"its initial_state is \[1, 5\]"),
        (ROW + sequences(state("h", [1, 4], [2, 4])), r"needs fixed dims that fit \[1, 4\]"),
        (ROW + sequences(state("h", [-1, 4], [-1, 4])), "needs fixed dims"),
        (ROW + sequences(state("h", [-1, 4], [1 << 40, 4])), "over the limit"),
        (ROW + sequences(state("h", [1, 4], [1, 4], "")), "either zero_data or a data_file"),
        (ROW + sequences(state("h", [2, 4], [2, 4], FROM_FILE)), "takes 32 bytes, but it has 20"),
        (ROW + sequences(state("h", [2], [2], FROM_FILE, "STRING")), "expected 2 length-prefixed strings"),
        (ROW + sequences(state("h", [1, 4], [1, 4], 'data_file: "no"')), "initial_state/no is missing"),
        (ROW + sequences(state("h", [1, 4], [1, 4], 'data_file: "../1/model.onnx"')), "outside the model's"),
        (ROW + sequences(state("h", [1, 4], [1, 4], 'data_file: "/first"')), "outside the model's"),
        (ROW + sequences('state { input_name: "h" }'), "needs an input_name, an output_name and a data_type"),
        (ROW + sequences(state("h", [1, 4]) * 2), "makes the input 'h'"),
        (ROW + listed("input", "h", [1, 4]) + sequences(state("h", [1, 4])), "makes the input 'h'"),
        (ROW + sequences(control("h", "START", FLAGS)), "'h' is FP32 in the model, but is listed as INT32"),
        (ROW + sequences(control("h", "END", "fp32_false_true: [0, 1]")), "'h' has one element"),
        (ROW + sequences(control("go", "START", FLAGS)), "no input 'go' for a control_input"),
        (sequences(control("h", "START", "int32_false_true: [0]")), "needs two values"),
        (sequences(control("h", "START", FLAGS + " bool_false_true: [0, 1]")), "needs two values"),
        (sequences(control("h", "START", "int32_false_true: [0, 4294967296]")), "is invalid"),
        (sequences(control("h", "CORRID", "data_type: TYPE_FP32")), "needs a data_type"),
        (sequences(control("h", "MIDDLE", FLAGS)), "CONTROL_SEQUENCE_MIDDLE"),
        (sequences(control("h", "END", FLAGS), control("x", "END", FLAGS)), "share a name or a kind"),
        (sequences("iterative_sequence: true"), "sequence_batching.iterative_sequence"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled"),
        ('batch_input { target_name: "h" source_input: "x" }', "batch_input"),
        ('batch_output { target_name: "y" source_input: "x" }', "batch_output"),
        (listed("input", "x", [-1], "allow_ragged_batch: true"), "input.allow_ragged_batch"),
        (listed("input", "x", [2], "is_shape_tensor: true"), "input.is_shape_tensor"),
        (listed("output", "y", [2], "is_non_linear_format_io: true"), "output.is_non_linear_format_io"),
    ],
)
def test_what_cannot_be_served_fails_the_load_by_name(tmp_path, config, message):
    replace(CASES["data file"], config=config).add_to(tmp_path, "m")
    with pytest.raises(ModelError, match=message):
        bound(tmp_path)


def test_a_feature_that_is_turned_off_is_no_fault(tmp_path):
    config = listed("input", "x", [4], "allow_ragged_batch: false is_shape_tensor: false")
    add_model(
        tmp_path,
        "m",
        "(float[4] x) => (float[4] y) { y = Neg(x) }",
        config + "batch_input [] model_transaction_policy { decoupled: false }",
    )
    assert list(bound(tmp_path).contract.inputs) == ["x"]


def test_a_tflite_model_may_have_controls_but_no_state(tmp_path):
    graph = tflite_graph("x h", "y", [tflite_layer("MUL", "x h", "y")], dict.fromkeys("xhy", (1,)))
    source = tflite_file(tmp_path, replace(graph, input_aliases={"go": "h"}))
    add_model(tmp_path / "a", "m", source, sequences(control("go", "START", "fp32_false_true: [0, 1]")))
    assert [each.tensor for each in bound(tmp_path / "a").controls] == ["h"]
    add_model(tmp_path / "b", "m", source, sequences(state("h", [1], output="y")))
    with pytest.raises(ModelError, match=r"sequence_batching\.state"):
        bound(tmp_path / "b")
