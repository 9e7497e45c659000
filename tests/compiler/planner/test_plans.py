import numpy as np
import pytest

import dinfer
from dinfer.compiler.planner import MEM_COPY
from dinfer.compiler.planner.place import Sizing, share_out, size_for_one_machine
from tests.support import corpus
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, ops_of, tflite_file, tflite_graph, tflite_layer


def layers_by_partition(plan):
    return [ops_of(partition.subgraph.layers) for partition in plan.partitions]


def test_layers_fall_back_in_order_and_every_refusal_is_kept(tmp_path):
    path = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { a = Add(x, x) b = Neg(a) y = Abs(b) }")
    with dinfer.load(
        path, backends="mock,other=mock,litert,reference", options={"other.ops": "Neg"}, keep_slivers=True
    ) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["mock", "other", "reference"]
        assert [layer.op for layer in model.plan.partitions[1].layers] == [MEM_COPY, "onnx.Neg"]
        assert model.plan.refusals == {
            "b": {"mock": "it supports only Add and 2-D convolution"},
            "y": {
                "mock": "it supports only Add and 2-D convolution",
                "other": "it supports only Neg",
                "litert": "it runs only TFLite layers",
            },
        }


def test_a_layer_that_nothing_supports_is_named_with_each_backends_reason(tmp_path):
    path = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { a = Neg(x) y = local.Mystery(a) }")
    with pytest.raises(dinfer.Error) as raised:
        dinfer.load(path)
    heading, layer, *reasons = str(raised.value).splitlines()
    assert heading == "Failed to assign a backend to each layer."
    assert layer.strip() == "'y' (onnx.local:Mystery)"
    assert [reason.split(":")[0].strip() for reason in reasons] == ["onnxruntime", "reference"]
    assert all("Mystery" in reason for reason in reasons)


def test_an_unknown_tflite_custom_operator_is_refused_before_any_run(tmp_path):
    graph = tflite_graph("x", "y", [tflite_layer("CUSTOM:Mystery", "x", "y")], {"x": (2,), "y": (2,)})
    with pytest.raises(dinfer.Error, match=r"(?s)Failed to assign.*litert: .*Mystery"):
        dinfer.load(tflite_file(tmp_path, graph))


def test_what_the_engine_lacks_runs_on_the_reference(tmp_path):
    path = onnx_file(tmp_path, "(double[2] x) => (double[2] y) { a = Neg(x) b = Acosh(a) y = Neg(b) }")
    with dinfer.load(path, keep_slivers=True) as model:
        assert [partition.backend for partition in model.plan.partitions] == [
            "onnxruntime",
            "reference",
            "onnxruntime",
        ]
        assert len(model.plan.stages) == 2
        assert_close(model.run({"x": [-2, -3]}), [-np.arccosh([2.0, 3.0])])


def test_stages_have_similar_costs_and_are_cut_at_narrow_places(tmp_path):
    blocks = " ".join(
        f"w{n} = MatMul(x{n}, up) r{n} = Relu(w{n}) x{n + 1} = MatMul(r{n}, down)" for n in range(8)
    )
    text = f"(float[64, 16] x0) => (float[64, 16] x8) {{ {blocks} }}"
    with dinfer.load(onnx_file(tmp_path, text, up=floats(16, 512), down=floats(512, 16)), stages=4) as model:
        assert list(model.plan.typical_bytes) == ["x2", "x4", "x6"]
        assert [set(partition.subgraph.constants) for partition in model.plan.partitions] == [
            {"up", "down"}
        ] * 4


def test_a_typical_shape_moves_the_cut(tmp_path):
    chain = (
        "a1 = Exp(a) a2 = Sin(a1) a3 = Cos(a2) y = Neg(a3) b1 = Exp(b) b2 = Sin(b1) b3 = Cos(b2) z = Neg(b3)"
    )
    path = onnx_file(tmp_path, f"(float[m] a, float[n] b) => (float[m] y, float[n] z) {{ {chain} }}")
    for large, cut in (("a", "a2"), ("b", "b2")):
        with dinfer.load(path, stages=2, shapes={large: [10**6]}) as model:
            assert model.plan.typical_bytes == {cut: 4 * 10**6}


QDQ = """(float[4, 4] x) => (float[4, 4] y) {
    q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale) weights = DequantizeLinear(w, scale)
    m = MatMul(d, weights) r = Relu(m) q2 = QuantizeLinear(r, scale) y = DequantizeLinear(q2, scale) }"""
QDQ_CONSTANTS = {"scale": np.float32(0.25), "w": np.arange(16, dtype=np.uint8).reshape(4, 4)}


def test_no_cut_goes_through_a_quantize_dequantize_group(tmp_path):
    with dinfer.load(onnx_file(tmp_path, QDQ, **QDQ_CONSTANTS), stages=6) as model:
        assert list(model.plan.typical_bytes) == ["q", "q2"]
        assert model.plan.notes == (
            "Made 3 of the 6 stages asked for: a cut would go through a quantize/dequantize group.",
        )


def test_a_group_goes_whole_to_a_backend_that_has_all_of_it(tmp_path):
    path = onnx_file(tmp_path, QDQ, **QDQ_CONSTANTS)
    with dinfer.load(
        path, backends="mock,onnxruntime", options={"mock.ops": "MatMul"}, keep_slivers=True
    ) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["onnxruntime"]
        assert "must stay with 'd'" in model.plan.refusals["m"]["mock"]


def test_a_group_gives_way_if_no_backend_has_all_of_it(tmp_path):
    path = onnx_file(tmp_path, QDQ, **QDQ_CONSTANTS)
    options = {"a.ops": "MatMul,Relu", "b.ops": "QuantizeLinear,DequantizeLinear"}
    with dinfer.load(path, backends="a=mock,b=mock", options=options, keep_slivers=True) as model:
        assert_close(model.run({"x": floats(4, 4)}), own_engine(path, {"x": floats(4, 4)}))


def test_no_cut_goes_through_a_value_that_is_not_a_tensor(tmp_path):
    text = """(float[2] x) => (float[4] y) {
        a = Neg(x) s = SequenceConstruct(a) b = Abs(x)
        t = SequenceInsert(s, b) y = ConcatFromSequence<axis = 0>(t) }"""
    with dinfer.load(onnx_file(tmp_path, text), stages=5) as model:
        assert layers_by_partition(model.plan)[2:] == [
            ["SequenceConstruct", "SequenceInsert", "ConcatFromSequence"]
        ]
        assert "not a tensor" in model.plan.notes[0]
        assert model.run({"x": [1, -2]})["y"].tolist() == [-1, 2, 1, 2]


@pytest.mark.parametrize("name", ["microwakeword_okay_nabu_int8.tflite", "lyra_decoder_mixed.tflite"])
def test_no_cut_goes_through_shared_state(name):
    with dinfer.load(corpus.path(name), stages=1000) as model:
        owned = [state for partition in model.plan.partitions for state in partition.subgraph.state]
        assert len(owned) == len(set(owned)) == len(model.plan.graph.state) > 0
        assert "shared state" in model.plan.notes[0]


@pytest.mark.parametrize("name", ["retinaface_qdq_int8.onnx", "mediapipe_face_sparse_fp16.tflite"])
def test_no_weight_crosses_a_boundary(name):
    with dinfer.load(corpus.path(name), stages=12) as model:
        varying = set(model.plan.graph.inputs)
        for layer in model.plan.graph.layers:
            varying.update(() if varying.isdisjoint(layer.reads) else layer.writes)
        assert len(model.plan.typical_bytes) >= 11
        assert varying.issuperset(model.plan.typical_bytes)


def test_a_deep_model_is_planned_and_run_without_recursion(tmp_path):
    chain = " ".join(f"n{n} = Neg(x{n}) x{n + 1} = Add(n{n}, one)" for n in range(1500))
    path = onnx_file(tmp_path, f"(float[1] x0) => (float[1] x1500) {{ {chain} }}", one=np.float32(1))
    with dinfer.load(path, backends="mock,reference", keep_slivers=True) as model:
        assert model.run({"x0": [5]})["x1500"] == 5


@pytest.mark.parametrize(
    ("stages", "cores", "replicas", "threads", "expected"),
    [
        (1, 8, None, None, Sizing(8, 1)),
        (3, 8, None, None, Sizing(2, 1)),
        (3, 2, None, None, Sizing(1, 1)),
        (2, 8, 1, None, Sizing(1, 4)),
        (1, 8, None, 4, Sizing(2, 4)),
    ],
)
def test_replicas_fill_the_cores(stages, cores, replicas, threads, expected):
    assert size_for_one_machine(stages, cores, replicas, threads) == expected


def test_workers_are_shared_out_among_stages():
    assert share_out("abcde", 2) == ["ace", "bd"]
    assert share_out("ab", 4) == [["a"], ["a"], ["b"], ["b"]]
