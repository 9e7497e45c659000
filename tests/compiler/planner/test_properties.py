"""Random graphs with random assignments."""

import itertools
from types import SimpleNamespace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from dinfer.backend.registry import BackendChoice, parse_choices
from dinfer.compiler.planner import MEM_COPY, make_plan
from dinfer.ir.dialects.files import read_model
from dinfer.runtime.local_hosts import LocalHosts
from dinfer.runtime.model import Model
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, tflite_file, tflite_graph, tflite_layer

OPS = {"Add": "ADD", "Sub": "SUB", "Max": "MAXIMUM", "Min": "MINIMUM", "Tanh": "TANH", "Sin": "SIN"}
UNARY = ("Tanh", "Sin")
SOURCES = ["x", "z", "w"]


@st.composite
def cases(draw, backends=3, most_layers=14):
    """Layers as (operator, operands, backend). Layer n writes tn."""
    layers = []
    for index in range(draw(st.integers(1, most_layers))):
        op = draw(st.sampled_from(list(OPS)))
        known = st.sampled_from(SOURCES + [f"t{earlier}" for earlier in range(index)])
        operands = [draw(known) for _ in range(1 if op in UNARY else 2)]
        layers.append((op, operands, draw(st.integers(0, backends - 1))))
    outputs = draw(st.sets(st.integers(0, len(layers) - 1))) | {len(layers) - 1}
    return layers, [f"t{index}" for index in sorted(outputs)]


def write(folder, case, dialect):
    layers, outputs = case
    for old in folder.glob("model.*"):
        old.unlink()
    if dialect == "onnx":
        body = " ".join(f"t{n} = {op}({', '.join(operands)})" for n, (op, operands, _) in enumerate(layers))
        results = ", ".join(f"float[3] {name}" for name in outputs)
        return onnx_file(folder, f"(float[3] x, float[3] z) => ({results}) {{ {body} }}", w=floats(3, seed=2))
    built = [tflite_layer(OPS[op], " ".join(operands), f"t{n}") for n, (op, operands, _) in enumerate(layers)]
    shapes = dict.fromkeys(["x", "z", *(layer.name for layer in built)], (3,))
    return tflite_file(folder, tflite_graph("x z", " ".join(outputs), built, shapes, w=floats(3, seed=2)))


def plan_for(path, layers, stages=None):
    def advisor(name):
        def support(graph):
            return {x.name: "not mine" for x in graph.layers if layers[int(x.name[1:])][2] != int(name)}

        return SimpleNamespace(support=support)

    return make_plan(read_model(path), parse_choices("0,1,2"), advisor, stages)


# Grouping each backend's layers by themselves gives two partitions here that wait on each other.
INTERLOCKED = (
    [
        ("Tanh", ["x"], 0),
        ("Sin", ["z"], 1),
        ("Sin", ["t0"], 1),
        ("Tanh", ["t1"], 0),
        ("Add", ["t1", "t2"], 1),
        ("Add", ["t0", "t3"], 0),
    ],
    ["t4", "t5"],
)


@settings(max_examples=200)
@given(cases(), st.sampled_from(["onnx", "tflite"]), st.integers(1, 6))
@example(INTERLOCKED, "onnx", 1)
def test_partitions_are_acyclic_and_the_answer_is_the_unsplit_one(tmp_path_factory, case, dialect, stages):
    path = write(tmp_path_factory.getbasetemp(), case, dialect)
    plan = plan_for(path, case[0], stages)

    produced = {}
    for partition in plan.partitions:
        copies = [
            (layer.name, layer.attributes["source"]) for layer in partition.layers if layer.op == MEM_COPY
        ]
        assert copies == [
            (name, produced[name]) for name in partition.subgraph.inputs if name not in ("x", "z")
        ]
        assert all(
            case[0][int(layer.name[1:])][2] == int(partition.backend) for layer in partition.subgraph.layers
        )
        produced |= dict.fromkeys(partition.subgraph.outputs, partition.index)
    assert len(plan.stages) == stages or plan.notes

    kinds = {"0": "onnxruntime" if dialect == "onnx" else "litert", "1": "reference"}
    backends = [
        BackendChoice(stage.backend, kinds.get(stage.backend, kinds["0"])).create() for stage in plan.stages
    ]
    inputs = {"x": floats(3), "z": floats(3, seed=1)}
    with Model(plan, LocalHosts("random", plan, backends)) as model:
        assert_close(model.run(inputs), own_engine(path, inputs))


@settings(max_examples=60)
@given(cases(backends=2, most_layers=6))
@example(INTERLOCKED)
def test_two_backends_get_the_fewest_partitions_possible(tmp_path_factory, case):
    plan = plan_for(write(tmp_path_factory.getbasetemp(), case, "tflite"), case[0])
    placed = {layer.name: layer for partition in plan.partitions for layer in partition.subgraph.layers}

    def partitions_in(order):
        position = {name: index for index, name in enumerate(order)}
        runs = all(position.get(read, -1) < position[name] for name in order for read in placed[name].reads)
        return (
            len(list(itertools.groupby(order, lambda name: case[0][int(name[1:])][2])))
            if runs
            else len(order)
        )

    assert len(plan.partitions) <= min(map(partitions_in, itertools.permutations(placed)))
