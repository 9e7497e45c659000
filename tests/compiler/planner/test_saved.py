"""`dinfer plan --out` and `--plan`."""

import contextlib
import copy
import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dinfer
from dinfer.errors import ModelError, UsageError
from dinfer.testing import inject
from tests.support.command import command
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file

VERSION_1 = Path(__file__).with_name("plan_version_1.json")
"""Every release must read it. Never write it anew."""
X = {"x": floats(4)}


def fixed_model():
    """y = Abs(Sin(Neg(x) + Neg(x)) + w). No library writes it, so its bytes and its hash never change."""

    def field(number, *parts):
        body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
        size = bytes([len(body)] if len(body) < 128 else [len(body) % 128 + 128, len(body) // 128])
        return bytes([number * 8 + 2]) + size + body

    def node(op, output, *inputs):
        return field(1, *(field(1, name) for name in inputs), field(2, output), field(4, op))

    def four_floats(number, name):
        return field(number, field(1, name), field(2, field(1, b"\x08\x01", field(2, field(1, b"\x08\x04")))))

    nodes = [("Neg", "a", "x"), ("Neg", "twin", "x"), ("Add", "b", "a", "twin"), ("Sin", "c", "b")]
    nodes += [("Add", "d", "c", "w"), ("Abs", "y", "d")]
    weight = field(5, b"\x08\x04\x10\x01", field(8, "w"), field(9, struct.pack("<4f", 1, -2, 3, -4)))
    ends = four_floats(11, "x"), four_floats(12, "y")
    graph = field(7, *(node(*each) for each in nodes), field(2, "model"), weight, *ends)
    return b"\x08\x0a" + graph + field(8, b"\x10\x15")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(fixed_model())
    return Path("model.onnx")


def edited(**changes):
    Path("edited.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    return "edited.json"


def loaded(plan, source="model.onnx", **settings):
    with dinfer.load(source, plan=plan, **settings) as model:
        assert_close(model.run(X), own_engine(Path(source), X))
        return model.plan


def layout(plan):
    return " ".join(f"{p.backend}:{','.join(x.name for x in p.subgraph.layers)}" for p in plan.partitions)


def test_version_1_is_read():
    plan = loaded(VERSION_1)
    assert layout(plan) == "onnxruntime:a npu:b onnxruntime:c npu:d onnxruntime:y"
    assert plan.backends[0].options == {"layer_ms": "1"}
    assert plan.findings.goal == "throughput"


def test_a_plan_comes_back_as_it_was_and_nothing_is_measured():
    made = command(
        "plan model.onnx -c auto,mock -O mock.ops=all --stages 2 --shape x=4 --out a.json --json"
    ).json
    with inject("mock") as faults:
        again = command("plan model.onnx --plan a.json --out b.json --json").json
        assert {call.stage for call in faults.calls} == {"discovery", "support"}
    for plan in (made, again):
        for layer in (layer for each in plan["partitions"] for layer in each["layers"]):
            layer.pop("refusals", None)
    assert again == made
    assert Path("b.json").read_text() == Path("a.json").read_text()
    with inject("mock") as faults:
        assert command("run model.onnx --plan a.json --json").json["backends"] == ["mock"]
        assert [call.stage for call in faults.calls].count("execute") == 2


def test_the_workers_may_change_but_then_the_prediction_is_gone():
    assert command(f"plan model.onnx --plan {VERSION_1} --tune-seconds 0 --json").json["predicted"]
    plan = command(f"plan model.onnx --plan {VERSION_1} --replicas 5 --threads 3 --json").json
    assert ({(each["replicas"], each["threads"]) for each in plan["stages"]}, plan["predicted"]) == (
        {(5, 3)},
        None,
    )
    result = command(f"plan model.onnx --plan {VERSION_1} --worker-memory 40")
    assert (result.status, "Stage 0 of the saved plan needs" in result.err) == (1, True)


@pytest.mark.parametrize(
    "given",
    [{"backends": "mock"}, {"stages": 2}, {"goal": "latency"}, {"fp16": True}, {"keep_slivers": True}],
    ids=str,
)
def test_what_it_has_decided_cannot_be_given_again(given):
    with pytest.raises(UsageError, match=r"its own choice of \w+; leave that out"):
        loaded(VERSION_1, **given)


def test_another_model_is_refused(model):
    model.write_bytes(fixed_model().replace(b"Sin", b"Cos"))
    with pytest.raises(ModelError, match="a plan for another model"):
        loaded(VERSION_1)


def test_external_weights_are_part_of_the_model(tmp_path):
    path = onnx_file(tmp_path, "(float[4] x) => (float[4] y) { y = Add(x, w) }", name="apart", w=floats(4))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert command("plan apart.onnx --tune-seconds 0 --out plan.json").status == 0
    loaded("plan.json", path)
    Path("weights").unlink()
    Path("weights").write_bytes(np.ones(4, np.float32).tobytes())
    with pytest.raises(ModelError, match="a plan for another model"):
        loaded("plan.json", path)


def test_layers_find_their_places_when_the_optimizer_leaves_others():
    assert layout(loaded(edited(optimize=False))).startswith("onnxruntime:a,twin npu:b onnxruntime:c")
    command(
        "plan model.onnx --no-optimize -c mock,onnxruntime --keep-slivers --tune-seconds 0 --out plain.json"
    )
    Path("plain.json").write_text(
        Path("plain.json").read_text().replace('"optimize": false', '"optimize": true')
    )
    assert layout(loaded("plain.json")) == "onnxruntime:a mock:b onnxruntime:c mock:d onnxruntime:y"


def test_a_backend_that_is_absent_or_now_refuses_is_an_error():
    with inject("npu") as faults:
        faults.add("discovery", error="persistent", message="no board")
        with pytest.raises(ModelError, match=r"puts 'b' \(onnx.Add\) on npu, but here .*no board"):
            loaded(VERSION_1)
        result = command(f"run model.onnx --plan {VERSION_1}")
    assert (result.status, "needs the backend 'npu'" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"format_version": 2}, "has the format version 2, but this dinfer reads up to 1"),
        ({"format": "other"}, "is not a plan"),
        ({"surprise": 1}, "unknown key 'surprise'"),
        ({"stages": []}, "names a stage that it lacks"),
        ({"partitions": []}, "do not hold this model's layers"),
        ({"stages": [], "partitions": []}, "do not hold this model's layers"),
        ({"backends": [{"name": "npu", "kind": "mock"}]}, "must stand once"),
        (
            {"backends": [{"name": name, "kind": "auto"} for name in ("npu", "onnxruntime")]},
            "'auto' cannot be",
        ),
        ({"backends": [{"name": name, "kind": "a,b"} for name in ("npu", "onnxruntime")]}, "'a,b' cannot be"),
        ({"shapes": {"x": [-1]}}, "wrong kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_wrong_says_how(changes, said):
    with pytest.raises(ModelError, match=said):
        loaded(edited(**changes))


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff\xfe\xfd", b"[" * 10**5, b"[]", b"1" * 10**5], ids=range(6)
)
def test_a_file_that_is_no_plan(content):
    if content is not None:
        Path("bad.json").write_bytes(content)
    result = command("plan model.onnx --plan bad.json")
    assert (result.status, "bad.json" in result.err, len(result.err) < 500) == (1, True, True)


def places_in(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path, *(place for key, child in children for place in places_in(child, (*path, key)))]


SAVED = json.loads(VERSION_1.read_text())
ANYTHING = [None, True, 0, 1, 4, -1, 2**62, 0.5, float("nan"), "", "y", "npu", "\ud800\x1b[", [], ["y"], {}]


@settings(max_examples=120)
@given(st.sampled_from(places_in(SAVED)[1:]), st.sampled_from(ANYTHING))
def test_any_value_in_any_place_gives_an_error_or_the_right_answer(place, value):
    parent = plan = copy.deepcopy(SAVED)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    with contextlib.suppress(dinfer.Error):
        loaded(edited(**plan), threads=1)
