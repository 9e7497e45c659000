"""`auto` chooses a batch size, or tunes for the one that it is given."""

import pytest

from tests.measure.tuning.scripted import KERNELS, Script, ScriptedBench, chain_file, layout
from tests.support.models import floats, onnx_file


@pytest.fixture
def chain(tmp_path):
    return chain_file(tmp_path, ["Sin"] * 2, size="n, 4")


def tuned(path, script, served=True, **settings):
    bench = ScriptedBench(served=served, onnxruntime=script)
    return bench.plan(path, **settings), bench


@pytest.mark.parametrize(
    ("script", "rows", "note"),
    [
        (Script(1), 32, "batches of up to 32 rows"),
        (Script(1, row_ms=1), 8, "(1.33× at 2, 1.60× at 4, 1.78× at 8, 1.88× at 16, 1.94× at 32 rows)"),
        (Script(0.1, row_ms=1), None, "it gains too little (1.05× at 2,"),
        (Script(500), None, "too slow or too large"),
        (Script(1, batch_error=0.01), None, "changes the answers"),
        (Script(1, most_rows=1), None, "a batch of 2 fails: too many rows"),
    ],
)
def test_the_smallest_batch_with_most_of_a_clear_gain_is_chosen(chain, script, rows, note):
    plan, _ = tuned(chain, script, tuning={"tune_seconds": 200})
    assert plan.findings.batch_rows == rows
    assert note in plan.notes[-1]


@pytest.mark.parametrize("row_ms", [0, 1, 10, 40, 300])
def test_it_adds_little_time(chain, row_ms):
    times = [tuned(chain, Script(1, row_ms=row_ms), tuning={"max_batch": n})[1].now for n in (1, None)]
    assert times[0] < times[1] < times[0] + 2.2


def test_the_cache_keeps_it_apart_from_a_size_that_is_given(chain):
    first, (again, bench) = tuned(chain, Script())[0], tuned(chain, Script())
    assert (again.findings.batch_rows, again.notes, bench.opened) == (32, first.notes, [])
    assert not tuned(chain, Script(), tuning={"max_batch": 4})[0].findings.cached


@pytest.mark.parametrize(
    "settings",
    [
        *({"tuning": {"max_batch": size}} for size in (0, 1, 8)),
        {"tuning": {"goal": "latency"}},
        {"backends": "onnxruntime", "tuning": {"goal": "throughput"}},
        {"served": False, "tuning": {"goal": "throughput"}},
    ],
)
def test_only_auto_for_a_server_s_throughput_chooses_and_only_if_no_size_is_given(chain, settings):
    plan, _ = tuned(chain, Script(), **settings)
    assert (plan.findings.batch_rows, plan.notes) == (None, ())


def test_a_sample_of_several_rows_is_joined_whole(chain):
    plan, bench = tuned(chain, Script(), tuning={"samples": [{"x": floats(3, 4)}]})
    assert (plan.findings.batch_rows, {len(x) % 3 for x in bench.inputs}) == (96, {0})


def test_a_batch_fits_the_worker(tmp_path):
    path = chain_file(tmp_path, ["Sin"] * 2, size="n, 100000")
    sizes = [
        tuned(path, Script(), constraints={"worker_memory": memory})[0].findings.batch_rows
        for memory in (16 << 20, 1 << 30)
    ]
    assert 1 < sizes[0] < sizes[1] == 32


def test_weights_do_not_count_as_part_of_a_batch(tmp_path, monkeypatch):
    monkeypatch.setitem(KERNELS, "MatMul", lambda x: x)
    text = "(float[n, 1024] x) => (float[n, 1024] t0) { t0 = MatMul(x, w) }"
    assert tuned(onnx_file(tmp_path, text, w=floats(1024, 1024)), Script())[0].findings.batch_rows == 32


def test_rows_that_depend_on_each_other_are_never_joined(tmp_path, monkeypatch):
    monkeypatch.setitem(KERNELS, "Softmax", lambda x: x)
    path = onnx_file(tmp_path, "(float[n, 4] x) => (float[n, 4] t0) { t0 = Softmax<axis = 0>(x) }")
    for size in (8, None):
        plan, bench = tuned(path, Script(), tuning={"max_batch": size})
        assert (plan.findings.batch_rows, {len(x) for x in bench.inputs}) == (None, {1})
    assert "works across the rows" in plan.notes[-1]


@pytest.mark.parametrize(
    ("size", "most_rows", "best"), [(1, 1000, "onnxruntime"), (16, 1000, "npu"), (16, 1, "onnxruntime")]
)
def test_backends_are_compared_at_the_size_that_is_given(chain, size, most_rows, best):
    """Unless the model fails on a batch, and so will be served without."""
    bench = ScriptedBench(onnxruntime=Script(0, row_ms=1, most_rows=most_rows), npu=Script(4))
    plan = bench.plan(chain, tuning={"max_batch": size})
    assert (layout(plan), plan.notes) == (f"{best}:01", ())
    assert plan.stages[0].seconds == pytest.approx(0.008 if best == "npu" else 0.002)
