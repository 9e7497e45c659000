import numpy as np
import pytest

import dinfer
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.files import read_model
from dinfer.testing import inject
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file

CHAIN = """(float[2] x) => (float[2] y) {{
    a = Add(x, x) b = Add(a, x) {0} = Add(b, a) c = Add({0}, x) y = Add(c, c) }}"""


def test_an_untouched_layer_runs_by_itself_between_substituted_ones(tmp_path):
    path = onnx_file(tmp_path, CHAIN.format("unoptimizable"))
    mock = BackendChoice("mock", "mock").create()
    workload = mock.compile(read_model(path))
    assert [[layer.name for layer in part.layers] for part in workload.parts] == [
        ["a", "b"],
        ["unoptimizable"],
        ["c", "y"],
    ]
    assert_close(dict(workload.run({"x": floats(2)})), own_engine(path, {"x": floats(2)}))
    memory = mock.memory  # a, b and the untouched layer's result stay on the device
    assert (memory.allocations, memory.copies_in, memory.copies_out, memory.live) == (5, 1, 1, set())


def test_a_failed_layer_is_assigned_again_and_the_rest_stay(tmp_path):
    path = onnx_file(tmp_path, CHAIN.format("uncompilable"))
    with dinfer.load(path, backends="mock,onnxruntime", keep_slivers=True) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["mock", "onnxruntime", "mock"]
        assert model.plan.refusals == {
            "uncompilable": {"mock": "it failed to compile: the mock fails layers named so"}
        }
        assert_close(model.run({"x": floats(2)}), own_engine(path, {"x": floats(2)}))
    with pytest.raises(dinfer.Error, match=r"(?s)Failed to assign.*'uncompilable'.*failed to compile"):
        dinfer.load(path, backends="mock")
    with pytest.raises(dinfer.Error, match="mock could not compile partition 0"):
        dinfer.load(path, backends="mock,onnxruntime", keep_slivers=True, fallback=False)


def test_each_copy_into_and_out_of_the_device_is_counted(tmp_path):
    path = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { a = Add(x, x) n = Sin(a) y = Add(n, a) }")
    with (
        inject("mock") as faults,
        dinfer.load(
            path, backends="mock,reference", keep_slivers=True, options={"mock.layer_ms": 1}
        ) as model,
    ):
        for _ in range(2):
            model.run({"x": floats(2)})
        counters = faults.backends[-1].counters()
    assert [(c.category, c.name, c.unit, c.cores) for c in counters] == [
        ("MockCounters", "allocations", "", 1),
        ("MockCounters", "copies", "", 1),
        ("MockCounters", "busy", "microseconds", 4),
    ]
    allocations, copies, busy = counters.values()
    assert (allocations, copies) == ((10,), (10,))  # x in, a out; n and a in, y out
    assert np.all(np.array(busy) >= 1000)
