"""In a quantized model, no cut goes through a pattern that the engine fuses."""

from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.ir.graph import BOUNDARY_INPUTS
from tests.compiler.passes.cases import int64, onnx_case
from tests.measure.verify.planted import planted, verify
from tests.support.command import command
from tests.support.engines import assert_identical, own_engine
from tests.support.models import floats

WIDTH, BLOCKS = 64, 3
BLOCK = """
    q$, scale$, zero$ = DynamicQuantizeLinear(x$) i$ = MatMulInteger(q$, w$, zero$) f$ = Cast<to = 1>(i$)
    both$ = Mul(scale$, step) p$ = Mul(f$, both$) r$ = Add(p$, x$)
    m$ = ReduceMean(r$, last) d$ = Sub(r$, m$) s$ = Pow(d$, two) v$ = ReduceMean(s$, last)
    e$ = Add(v$, epsilon) root$ = Sqrt(e$) n$ = Div(d$, root$) g$ = Mul(n$, gain) x& = Add(g$, bias)"""


@pytest.fixture
def path(tmp_path):
    layers = "".join(BLOCK.replace("$", str(n)).replace("&", str(n + 1)) for n in range(BLOCKS))
    constants = {f"w{n}": (floats(WIDTH, WIDTH, seed=n) * 30).astype(np.int8) for n in range(BLOCKS)}
    constants |= {"step": np.float32(0.01), "two": np.float32(2), "epsilon": np.float32(1e-5)}
    constants |= {"last": int64(-1), "gain": floats(WIDTH), "bias": floats(WIDTH, seed=1)}
    layers += f" q, scale, zero = DynamicQuantizeLinear(x{BLOCKS}) y = DequantizeLinear(q, scale, zero)"
    return onnx_case(tmp_path, f"float[1, 512, {WIDTH}] x0", layers, **constants)


@pytest.mark.parametrize("stages", [2, 3, 4, 5, 7, 60])
def test_any_number_of_stages_gives_the_same_answer(path, stages):
    inputs = {"x0": floats(1, 512, WIDTH)}
    with dinfer.load(path, stages=stages, threads=1) as model:
        assert_identical(model.run(inputs), own_engine(path, inputs))
        assert len(model.plan.stages) == min(stages, BLOCKS + 1)
        assert any("a fused pattern" in note for note in model.plan.notes) == (stages > BLOCKS + 1)


def test_memory_may_force_a_cut_that_is_not_exact(tmp_path):
    layers = "a = Add(x, first) b = Add(a, second) c = Sin(b) y = QuantizeLinear(c, scale)"
    size = 1 << 16
    constants = {"first": floats(size), "second": floats(size, seed=1), "scale": np.float32(0.1)}
    path = onnx_case(tmp_path, "float[1] x", layers, "uint8[] y", **constants)
    for flags, stages in (("--stages 2", 1), (f"--worker-memory {6 * 4 * size}", 2)):
        assert len(command(f"plan {path} {flags} --tune-seconds 0 --json").json["stages"]) == stages


def test_verify_allows_a_cut_no_more_than_rounding(tmp_path):
    def spoil(graph, layer):
        is_cut = graph.details[BOUNDARY_INPUTS] and layer.op_type == "Mul"
        return is_cut and replace(layer, op="onnx.Div")  # which is 1% off

    layers = """q, scale, zero = DynamicQuantizeLinear(x) d = DequantizeLinear(q, scale, zero)
        a = Sin(d) y = Mul(a, gain)"""
    path = onnx_case(tmp_path, "float[8] x", layers, gain=np.float32(1.005))
    arguments = path, "-c", "onnxruntime", "--against", "onnxruntime", "--stages", 9
    assert verify(*arguments)["passed"]
    with planted("onnxruntime", spoil):
        assert "changes when the model is cut" in verify(*arguments)["problem"]
