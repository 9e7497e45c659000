"""Slivers, the cap on partitions, and pins."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dinfer
from dinfer.backend import Device
from dinfer.backend.registry import BackendChoice, parse_choices
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.cuts.slivers import merge_slivers
from dinfer.compiler.planner.estimates.costs import Costs
from dinfer.compiler.planner.partition import Run
from dinfer.compiler.planner.planning import Planner
from dinfer.compiler.planner.settings import Constraints
from dinfer.compiler.planner.units import Unit
from dinfer.errors import ModelError, UsageError
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Layer
from dinfer.runtime.local_hosts import LocalHosts
from dinfer.runtime.model import Model
from tests.compiler.planner.test_properties import cases, write
from tests.support.command import command
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, tflite_graph


def alternating(folder, size=2):
    """The mock takes the Adds, a0 to a9, and refuses the Sins, s0 to s9."""
    layers = " ".join(f"s{n} = Sin({f'a{n - 1}' if n else 'x'}) a{n} = Add(s{n}, s{n})" for n in range(10))
    return onnx_file(folder, f"(float[{size}] x) => (float[{size}] a9) {{ {layers} }}")


def plan_of(path, backends="mock,onnxruntime", **settings):
    with dinfer.load(path, backends=backends, **settings) as model:
        inputs = {"x": floats(*model.inputs[0].shape)}
        assert_close(model.run(inputs), own_engine(path, inputs))
        return model.plan


def homes(plan):
    return {layer.name: each.backend for each in plan.partitions for layer in each.subgraph.layers}


def test_twenty_alternating_layers_make_few_partitions_and_the_plan_says_why(tmp_path):
    path = alternating(tmp_path)
    plan = plan_of(path)
    assert (len(plan.partitions), list(homes(plan).values()).count("mock")) == (3, 1)
    moved = [name for name, home in homes(plan).items() if name[0] == "a" and home != "mock"]
    assert all(plan.refusals[name]["mock"].startswith("it would be a sliver") for name in moved)
    shown = " ".join(command(f"plan {path} -c mock,onnxruntime --tune-seconds 0").out.split())
    assert "it would be a sliver, whose boundaries cost about" in shown
    assert "so 9 of the layers" in shown
    assert "--keep-slivers keeps them." in shown
    assert len(plan_of(path, keep_slivers=True).partitions) == 20


def test_a_run_with_enough_work_is_no_sliver(tmp_path):
    text = "(float[512, 512] x) => (float[512, 512] y) { a = MatMul(x, x) b = Tanh(a) y = MatMul(b, x) }"
    plan = plan_of(onnx_file(tmp_path, text), options={"mock.ops": "MatMul"})
    assert (homes(plan), plan.notes) == ({"a": "mock", "b": "onnxruntime", "y": "mock"}, ())


@pytest.mark.parametrize(("most", "made"), [(1, 1), (2, 2), (7, 7), (8, 8), (50, 20)])
def test_a_cap_gives_up_no_more_than_it_must(tmp_path, most, made):
    plan = plan_of(alternating(tmp_path), keep_slivers=True, max_partitions=most)
    assert made - 1 <= len(plan.partitions) <= made  # a merge in the middle removes two
    reasons = {why["mock"] for name, why in plan.refusals.items() if name[0] == "a"}
    assert bool(reasons) == (most < 20)
    assert all(why.startswith(f"the plan may have only {most} partition") for why in reasons)


def test_a_cap_may_need_a_later_backend_or_be_out_of_reach(tmp_path):
    path, options = alternating(tmp_path), {"b.ops": "Sin"}
    plan = plan_of(path, "mock,b=mock,z=reference,onnxruntime", options=options, max_partitions=1)
    assert set(homes(plan).values()) == {"z"}
    with pytest.raises(ModelError, match="needs 20 partitions, not 5"):
        plan_of(path, "mock,b=mock", options=options, max_partitions=5)
    with pytest.raises(UsageError, match="3 stages need as many partitions"):
        plan_of(path, stages=3, max_partitions=2)


@pytest.mark.parametrize(
    ("pins", "on_the_mock"),
    [
        ({"a3": "mock"}, "a3"),
        ({"a[12]": "mock"}, "a1 a2"),
        ({"a0": "reference", "Add": "mock"}, "a1 a2 a3 a4 a5 a6 a7 a8 a9"),
        ({"onnx.A*": "mock"}, "a0 a1 a2 a3 a4 a5 a6 a7 a8 a9"),
    ],
)
def test_a_pin_adds_its_backend_and_is_no_sliver(tmp_path, pins, on_the_mock):
    placed = homes(plan := plan_of(alternating(tmp_path), None, pins=pins))
    assert plan.refusals[on_the_mock[:2]]["onnxruntime"] == "the layer is pinned to mock"
    assert [name for name in placed if placed[name] == "mock"] == on_the_mock.split()


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--pin s3=mock", 1, "'s3' (onnx.Sin) is pinned to mock, but it supports only Add"),
        ("--pin conv*=mock", 2, "The pin 'conv*' matches no layer"),
        ("--pin a3=mokc", 2, "did you mean 'mock'"),
        ("--pin a3", 2, "--pin takes PATTERN=BACKEND"),
        ("--pin a3=mock --pin s*=onnxruntime --max-partitions 2", 1, "pin fewer layers"),
    ],
)
def test_a_pin_that_cannot_be_followed(tmp_path, flags, status, said):
    result = command(f"plan {alternating(tmp_path)} {flags}")
    assert (result.status, said in " ".join(result.err.split())) == (status, True), result.err


@settings(max_examples=80)
@given(st.data(), cases(), st.booleans(), st.none() | st.integers(1, 4))
def test_a_merged_plan_is_valid_and_gives_the_same_answers(tmp_path_factory, data, case, keep, most):
    """A layer's backend is the first that takes it. Of those after it, some do too, and the last always."""
    path = write(tmp_path_factory.getbasetemp(), case, "onnx")
    able = {
        f"t{n}": {str(first), "2", *data.draw(st.sets(st.sampled_from("012"[first:])))}
        for n, (_, _, first) in enumerate(case[0])
    }
    last = f"t{len(able) - 1}"
    pins = {last: data.draw(st.sampled_from(sorted(able[last])))} if data.draw(st.booleans()) else {}

    def advisor(name):
        refused = {layer: "not mine" for layer in able if name not in able[layer]}
        return SimpleNamespace(support=lambda _graph: refused, device=lambda: Device(name))

    def planned(**constraints):
        no_rewrites = Optimization(False)
        planner = Planner(
            read_model(path),
            parse_choices("0,1,2"),
            advisor,
            None,
            no_rewrites,
            Constraints(pins=pins, **constraints),
        )
        return planner.plan(planner.pieces(None))

    strict = planned(keep_slivers=True)
    try:
        plan = planned(keep_slivers=keep, max_partitions=most)
    except ModelError:
        assert most
        assert pins
        return
    placed = homes(plan)
    assert len(plan.partitions) <= min(len(strict.partitions), most or len(able))
    assert all(home in able[name] for name, home in placed.items())
    assert all(placed[name] == backend for name, backend in pins.items() if "w" not in case[0][-1][1])
    for name, home in homes(strict).items():
        assert placed[name] == home or plan.refusals[name][home]
    assert all(copy.attributes["source"] < each.index for each in plan.partitions for copy in each.copies)
    backends = [BackendChoice(stage.backend, "reference").create() for stage in plan.stages]
    inputs = {"x": floats(3), "z": floats(3, seed=1)}
    with Model(plan, LocalHosts("random", plan, backends)) as model:
        assert_close(model.run(inputs), own_engine(path, inputs))


def test_a_hinted_layer_is_no_sliver():
    net = dinfer.Network()
    value = net.input("x", [2])
    for number in range(6):
        value = net.tanh(net.add(value, value, name=f"a{number}", hint="mock" if number in (1, 4) else None))
    net.output(value)
    with dinfer.load(net, backends="mock,onnxruntime") as model:
        assert homes(model.plan)["a1"] == homes(model.plan)["a4"] == "mock"
        assert len(model.plan.partitions) < 12


def test_merging_takes_a_few_steps_for_each_of_twenty_thousand_layers():
    count = 20_000
    layers = [Layer(f"t{n + 1}", "tflite.ABS", (f"t{n}",), (f"t{n + 1}",)) for n in range(count)]
    names = [f"t{n}" for n in range(count + 1)]
    graph = tflite_graph("t0", f"t{count}", layers, dict.fromkeys(names, (1,)))
    runs = [Run("ab"[n % 2], [Unit([layer])]) for n, layer in enumerate(layers)]
    work = {layer: count - n for n, layer in enumerate(layers)}
    refusals, steps = {"a": dict.fromkeys(names[2::2], "no"), "b": {}}, []

    def seconds_for(_backend, work):
        steps.append(work)
        return work / 1e12

    costs = Costs(work, dict.fromkeys(names, 4), frozenset())
    merged, _ = merge_slivers(graph, runs, refusals, costs, seconds_for, False, None)
    assert [unit.layers[0] for run in merged for unit in run.units] == layers
    assert len(merged) <= 3
    assert len(steps) < 10 * count
