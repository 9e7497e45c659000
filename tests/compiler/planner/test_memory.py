"""Cutting a model to fit its workers."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinfer.backend import Device
from dinfer.backend.registry import parse_choices
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.place import place
from dinfer.compiler.planner.planning import Planner
from dinfer.compiler.planner.settings import Constraints
from dinfer.errors import ModelError
from dinfer.ir.dialects.files import read_model
from tests.support.command import command
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file

WIDTH = 64
SQUARE_BYTES = 4 * WIDTH * WIDTH


def products(folder, weights):
    """Layer tn multiplies by the nth of the weights, which go by their numbers."""
    body = " ".join(f"t{n} = MatMul({f't{n - 1}' if n else 'x'}, w{w})" for n, w in enumerate(weights))
    text = f"(float[1, {WIDTH}] x) => (float[1, {WIDTH}] t{len(weights) - 1}) {{ {body} }}"
    return onnx_file(folder, text, **{f"w{w}": floats(WIDTH, WIDTH, seed=w) / 8 for w in weights})


def plan_for(path, memory, stages=None, refused=(), reported=None, shapes=None):
    def advisor(name):
        refusals = dict.fromkeys(refused if name == "a" else (), "not mine")
        return SimpleNamespace(support=lambda _graph: refusals, device=lambda: Device(name))

    constraints = Constraints(worker_memory=memory, keep_slivers=True)
    graph, choices = read_model(path), parse_choices("a,b")
    planner = Planner(
        graph, choices, advisor, shapes, Optimization(False), constraints, (), lambda _: reported
    )
    return planner.plan(planner.pieces(stages), stages)


def weight_bytes(plan, stage):
    weights = {weight for index in stage.partitions for weight in plan.partitions[index].subgraph.weights()}
    return sum(weight.length for weight in weights)


def size_in(error):
    return int(re.search(r"with ([\d,]+) bytes", str(error))[1].replace(",", ""))


def test_a_model_is_cut_to_fit_and_gives_the_same_answers(tmp_path):
    path = products(tmp_path, range(6))
    flags = f"{path} --worker-memory {3 * SQUARE_BYTES}"
    plan = command(f"plan {flags} --json").json
    assert [each["weight_bytes"] for each in plan["partitions"]] == [2 * SQUARE_BYTES] * 3
    assert plan["notes"] == ["Made 3 stages, so that each fits in a worker's memory."]
    assert (plan["predicted"] is None, plan["plain_replication"]) == (False, None)
    (tmp_path / "x.txt").write_text(" ".join(map(str, (x := floats(1, WIDTH))[0])))
    (output,) = command(f"run {flags} -d {tmp_path / 'x.txt'} --json").json["outputs"]
    assert_close({"t5": np.float32(output["data"]).reshape(x.shape)}, own_engine(path, {"x": x}))


@pytest.mark.parametrize(
    ("weights", "stages"), [([0] * 6, 1), ([0, 1, 0, 1, 2, 3, 2, 3], 2), ([0, 1, 2] * 2, 3)]
)
def test_a_shared_weight_counts_once_in_each_stage_that_reads_it(tmp_path, weights, stages):
    assert len(plan_for(products(tmp_path, weights), 3 * SQUARE_BYTES).stages) == stages


@pytest.mark.parametrize(("given", "reported"), [(None, 3), (3, 100), (100, 3)])
def test_the_less_of_what_is_given_and_reported_counts(tmp_path, given, reported):
    plan = plan_for(
        products(tmp_path, range(4)), given and given * SQUARE_BYTES, reported=reported * SQUARE_BYTES
    )
    assert len(plan.stages) == 2


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=10),
    st.integers(SQUARE_BYTES // 2, 6 * SQUARE_BYTES),
    st.none() | st.integers(1, 5),
    st.sets(st.integers(0, 9)),
)
def test_every_stage_fits_or_the_error_has_a_size_that_does(
    tmp_path_factory, weights, memory, stages, refused
):
    (folder := tmp_path_factory.getbasetemp() / "fits").mkdir(exist_ok=True)
    (folder / "model.onnx").unlink(missing_ok=True)
    path, refused = products(folder, weights), [f"t{n}" for n in refused]
    try:
        plan = plan_for(path, memory, stages, refused)
    except ModelError as error:
        plan = plan_for(path, memory := size_in(error), stages, refused)
    for stage in plan.stages:
        assert weight_bytes(plan, stage) < stage.memory_bytes <= stage.memory_limit < memory
    assert len(plan.stages) >= min(stages or 1, len(weights))


@pytest.mark.parametrize("refused", [[], ["large"]])
def test_the_error_names_the_largest_layer_on_any_backend(tmp_path, refused):
    text = "(float[1, 64] x) => (float[1, 256] large) { small = MatMul(x, u) large = MatMul(small, v) }"
    path = onnx_file(tmp_path, text, u=floats(64, 64), v=floats(64, 256))
    with pytest.raises(ModelError, match=r"the layer 'large' \(onnx.MatMul\) needs .* has 1,000\.") as raised:
        plan_for(path, 1000, refused=refused)
    assert len(plan_for(path, size_in(raised.value), refused=refused).stages) == 2
    with pytest.raises(ModelError):
        plan_for(path, size_in(raised.value) - 10, refused=refused)


def test_tensors_count_as_weights_do(tmp_path):
    path = onnx_file(tmp_path, "(float[n] x) => (float[n] y) { y = Sin(x) }")
    assert plan_for(path, 4 << 30, shapes={"x": [1 << 20]}).stages[0].memory_bytes >= 2 * (4 << 20)
    with pytest.raises(ModelError, match="the layer 'y'"):
        plan_for(path, 4 << 30, shapes={"x": [1 << 30]})


def test_too_few_standalone_workers_are_an_error(tmp_path):
    plan = plan_for(products(tmp_path, range(6)), 3 * SQUARE_BYTES)
    placed = place(plan, lambda _: ["p:1", "q:1", "r:1"], 2, None, None, None, served=True)
    assert [stage.workers for stage in placed.stages] == [("p:1",), ("q:1",), ("r:1",)]
    with pytest.raises(ModelError, match="needs 3 standalone workers for a, not 2"):
        place(plan, lambda _: ["p:1", "q:1"], 2, None, None, None, served=True)
