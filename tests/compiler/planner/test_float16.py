"""What onnxruntime holds in float32 stays so, wherever a float16 model is cut, folded or run."""

import numpy as np
import onnxruntime
import pytest

import dinfer
from dinfer.ir.dialects.onnx.float16 import KERNELS
from dinfer.testing import inject
from dinfer_workers.backends.mock import MockBackend
from tests.compiler.passes.cases import int64, onnx_case
from tests.support.command import command
from tests.support.engines import own_engine

CONSTANTS = {"k": np.float16([[300, 400], [500, 600]]), "ones": np.float16([1, 1]), "zero": np.float16(0)}
CONSTANTS |= {"last": int64(-1), "swap": int64(1, 0), "square": int64(2, 2)}
LARGE, SMALL = np.float16([[300, 500], [700, 400]]), np.float16([[1e-4, 3e-4], [2e-4, 1e-4]])
RMS = "a = Mul(x, x) b = ReduceMean(a, last) c = Sqrt(b) y = Div(x, c)"
BRANCH = """then_branch = t () => (float16[] u) { a = Mul(x, x) u = Sqrt(a) },
    else_branch = e () => (float16[] v) { v = Neg(x) }"""
WAYS = {
    "whole": {},
    "halved": {"stages": 2},
    "cut everywhere": {"stages": 20},
    "unoptimized": {"stages": 20, "optimize": False},
    "reference": {"backends": "reference"},
    "reference, cut": {"backends": "reference", "stages": 20},
    "two backends": {
        "backends": "mock,onnxruntime",
        "options": {"mock.ops": "Mul,Div"},
        "keep_slivers": True,
    },
}


def case(folder, layers, outputs="float16[] y"):
    return onnx_case(folder, "float16[N, 2] x", layers, outputs, **CONSTANTS)


def assert_as_the_engine(path, **settings):
    with dinfer.load(path, threads=1, **settings) as model:
        for x in (LARGE, SMALL):
            for got, want in zip(model.run({"x": x}).values(), own_engine(path, {"x": x}), strict=True):
                np.testing.assert_allclose(got, want, rtol=2**-10, strict=True, err_msg=str(settings))
        assert not model.degraded
        return model.plan


@pytest.mark.parametrize(
    ("layers", "outputs"),
    [
        (RMS, "float16[] y"),
        (RMS, "float16[] y, float16[] a"),
        ("a = Mul(k, k) y = Div(x, a)", "float16[] y"),
        ("a = Add(k, k) b = Pow(a, ones) c = Mul(b, b) d = Mul(x, c) y = Div(d, c)", "float16[] y"),
        ("a = Mul(x, x) b = Gather(a, swap) y = Sqrt(b)", "float16[] y"),
        ("a = Mul(x, x) b = Identity(a) c = Reshape(b, square) y = Sqrt(c)", "float16[] y"),
        ("a = Mul(x, k) b = LayerNormalization(a, ones) y = Neg(b)", "float16[] y"),
        ("a = Mul(x, x) y = Cast<to = 1>(a)", "float[] y"),
        ("a = Cast<to = 1>(x) b = Mul(a, a) c = Cast<to = 10>(b) y = Sqrt(c)", "float16[] y"),
        (f"m = ReduceMax<keepdims = 0>(x) p = Greater(m, zero) y = If<{BRANCH}>(p)", "float16[] y"),
        ("a = Mul(x, x) b = Cast<to = 1>(a) c = Cast<to = 10>(b) y = Cast<to = 1>(c)", "float[] y"),
        (
            "a = Mul(x, x) b = Transpose<perm = [1, 0]>(a) c = Transpose<perm = [1, 0]>(b) y = Sqrt(c)",
            "float16[] y",
        ),
        ("a = Mul(x, x) b = Cast<to = 10>(a) c = Add(b, ones) y = Sqrt(c)", "float16[] y, float16[] b"),
        (
            "a = Cast<to = 1>(x) b = Mul(a, a) c = Cast<to = 10>(b) d = Cast<to = 1>(c) e = Cast<to = 10>(d) "
            "f = Add(e, ones) y = Sqrt(f)",
            "float16[] y",
        ),
        # In these the engine does round.
        ("a = Mul(x, x) b = Transpose(a) c = Transpose(b) y = Sqrt(c)", "float16[] y"),
        ("a = Mul(x, x) b = Cast<to = 10>(a) y = Sqrt(b)", "float16[] y, float16[] b"),
        ("a = Mul(x, x) b = Cast<to = 1>(a) c = Cast<to = 10>(b) y = Sqrt(c)", "float16[] y, float16[] c"),
        ("a = Cast<to = 1>(x) b = Mul(a, a) c = Cast<to = 10>(b) y = Cast<to = 1>(c)", "float[] y"),
        ("a = Mul(x, x) b = Gather(a, swap) c = Clip(b, zero) y = Sqrt(c)", "float16[] y"),
        ("a = Mul(x, x) b = IsInf(a) y = Not(b)", "bool[] y"),
    ],
)
def test_every_way_to_run_gives_the_engines_answer(tmp_path, layers, outputs):
    path = case(tmp_path, layers, outputs)
    for settings in WAYS.values():
        assert_as_the_engine(path, **settings)


def test_a_boundary_carries_float32_and_a_result_float16(tmp_path):
    plan = assert_as_the_engine(case(tmp_path, RMS, "float16[] y, float16[] a"), stages=4)
    first = plan.partitions[0].subgraph
    assert {name: first.tensors[name].dtype.name for name in first.outputs} == {
        "a": "float16",
        "a/fp32": "float32",
    }
    assert (len(plan.stages), plan.notes, plan.typical_bytes["a/fp32"]) == (4, (), 8)


@pytest.mark.parametrize("stages", [1, 5])
def test_openvino(tmp_path, stages):
    assert_as_the_engine(
        case(tmp_path, f"{RMS} d = Mul(k, k) z = Div(x, d)", "float16[] y, float16[] z"),
        backends="openvino",
        stages=stages,
    )


def test_a_model_reduced_to_float16_can_be_cut(tmp_path):
    layers = "a = MatMul(x, w) b = Mul(a, a) c = MatMul(b, w) y = Sqrt(c)"
    path = onnx_case(tmp_path, "float[2, 2] x", layers, w=np.float32([[300, 2], [1, 500]]))
    inputs = {"x": LARGE.astype(np.float32)}
    for settings in WAYS.values():
        with dinfer.load(path, fp16=True, **settings | {"optimize": True}) as model:
            np.testing.assert_allclose(model.run(inputs)["y"], own_engine(path, inputs)[0], rtol=1e-6)


def test_a_partition_that_falls_back_keeps_its_range(tmp_path):
    path = case(tmp_path, RMS)
    with inject("onnxruntime") as faults:
        faults.add("execute", error="persistent")
        with dinfer.load(path, stages=3) as model:
            np.testing.assert_array_equal(model.run({"x": LARGE})["y"], own_engine(path, {"x": LARGE})[0])
            assert len(model.degraded) == 3


def test_saved_and_tuned_plans(tmp_path):
    path, saved = case(tmp_path, RMS), tmp_path / "plan.json"
    assert command(f"plan {path} --stages 3 --tune-seconds 0 --out {saved}").status == 0
    assert len(assert_as_the_engine(path, plan=saved).stages) == 3
    tuned = assert_as_the_engine(path, stages=2, goal="throughput", tune_seconds=1, samples=[{"x": LARGE}])
    assert len(tuned.stages) == 2


def test_a_backend_that_cannot_convert_gets_float16_and_the_plan_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(MockBackend, "_takes", lambda _self, _graph, layer: layer.op_type == "Div")
    plan = assert_as_the_engine(case(tmp_path, RMS), backends="mock,onnxruntime", keep_slivers=True, stages=4)
    assert list(plan.typical_bytes) == ["a/fp32", "b/fp32", "c"]
    assert plan.notes[0].startswith("Float16 tensors cross a boundary ('c') beside a backend that cannot")


def test_the_engine_has_every_kernel_that_it_is_said_to():
    """Or a value would be rounded that it holds in float32."""
    found = {}
    for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        types = {name for allowed in kernel.type_constraints.values() for name in allowed}
        if kernel.provider == "CPUExecutionProvider" and "tensor(float16)" in types:
            name = f"{kernel.domain}:{kernel.op_name}".removeprefix(":")
            found[name] = min(found.get(name, 99), kernel.version_range[0])
    assert KERNELS.keys() <= found.keys()
    assert all(since in (1, found[name]) for name, since in KERNELS.items())


@pytest.mark.parametrize("condition", ["yes", "positive"])
@pytest.mark.parametrize("branch", ["u = Neg(b)", "u = Identity(b)", "w = Sqrt(b) u = Mul(w, x)"])
def test_a_branch_reads_what_is_held_in_float32(tmp_path, condition, branch):
    """The engine rounds on the way in and out, unless the condition is constant and it inlines the branch."""
    layers = f"""m = ReduceMax<keepdims = 0>(x) positive = Greater(m, zero) a = Neg(x) b = Mul(a, a)
        c = If<then_branch = t () => (float16[] u) {{ {branch} }},
            else_branch = e () => (float16[] v) {{ v = Abs(b) }}>({condition})
        d = Div(c, x) y = Neg(d)"""
    path = onnx_case(tmp_path, "float16[N, 2] x", layers, "float16[] y", yes=np.array(True), **CONSTANTS)
    for settings in WAYS.values():
        assert_as_the_engine(path, **settings)


def test_a_branch_is_inlined_within_another(tmp_path):
    inner = """If<then_branch = p () => (float16[] r) { r = Sqrt(b) },
        else_branch = q () => (float16[] s) { s = Abs(b) }>"""
    layers = f"""b = Mul(x, x) c = If<then_branch = t () => (float16[] u) {{ u = {inner}(yes) }},
        else_branch = e () => (float16[] v) {{ v = Neg(x) }}>(yes) y = Neg(c)"""
    path = onnx_case(tmp_path, "float16[N, 2] x", layers, "float16[] y", yes=np.array(True))
    for settings in WAYS.values():
        assert_as_the_engine(path, **settings)
