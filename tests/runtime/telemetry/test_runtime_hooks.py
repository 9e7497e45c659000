"""What hosts and drivers report of a request: its times, their totals, and its spans."""

import contextlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import dinfer
from dinfer.backend.registry import parse_choices
from dinfer.errors import InputError
from dinfer.runtime.local_hosts import LocalHosts
from tests.support.models import onnx_file

DIAMOND = "(float[N] x) => (float[N] y) { a = Neg(x) b = Sin(a) c = Cos(a) y = Add(b, c) }"


def run(path, backends, options, x, **tracing):
    """With a host for each stage. The totals are by partition."""
    with dinfer.load(path, backends=backends, options=options, optimize=False, keep_slivers=True) as model:
        plan = model.plan
    choices = {choice.name: choice for choice in parse_choices(backends, options)}
    ran = SimpleNamespace()

    def report(compute_ns, spans):
        ran.compute_ns, ran.spans = compute_ns, spans

    created = [choices[stage.backend].create() for stage in plan.stages]
    with contextlib.closing(LocalHosts("model", plan, created)) as hosts:
        try:
            ran.outcome = hosts.executor.run(hosts.routed, {"x": x}, ["y"], report=report, **tracing)
        except dinfer.Error as error:
            ran.outcome = error
        ran.totals = {
            each.spec.key.position: host.totals(each)
            for host in hosts._hosts.values()
            for each in host.partitions
        }
    return ran


def run_diamond(folder, **tracing):
    """Each layer is a partition: 0 feeds 1 and 2, which 3 joins."""
    options = {"ends.ops": "Neg,Add", "left.ops": "Sin", "right.ops": "Cos", "left.layer_ms": 20}
    backends = "ends=mock,left=mock,right=mock"
    return run(onnx_file(folder, DIAMOND), backends, options, np.zeros(5, np.float32), **tracing)


def test_a_request_has_the_time_of_its_longest_path_and_each_partition_its_totals(tmp_path):
    ran = run_diamond(tmp_path)
    assert ran.outcome["y"].tolist() == [1] * 5
    totals = ran.totals
    longer = max(totals[1], totals[2], key=lambda each: each.queue_ns + each.compute_ns)
    assert ran.compute_ns == sum(each.compute_ns for each in (totals[0], longer, totals[3]))
    assert max(totals[1].compute_ns, totals[2].compute_ns) >= 20e6
    assert [totals[i].runs for i in range(4)] == [1] * 4
    assert [totals[i].boundary_bytes for i in range(4)] == [0, 20, 20, 40]
    assert ran.spans == []


@pytest.mark.parametrize("layers", [False, True])
def test_each_span_reaches_the_driver_once(tmp_path, layers):
    ran = run_diamond(tmp_path, traced=True, layers=layers)
    kinds = Counter(span.kind for span in ran.spans)
    assert kinds == {"request": 1, "queue": 4, "run": 4, "memcopy": 6} | (
        {"layer": 4, "profiler": 8} if layers else {}
    )
    copies = [span for span in ran.spans if span.kind == "memcopy"]
    assert {(span.name, span.source_partition, span.partition) for span in copies} == {
        ("x", None, 0), ("a", 0, 1), ("a", 0, 2), ("b", 1, 3), ("c", 2, 3), ("y", 3, None),
    }  # fmt: skip
    assert {(span.bytes, span.way) for span in copies} == {(20, "local")}
    runs = {span.partition: span.duration_ns for span in ran.spans if span.kind == "run"}
    assert runs == {index: totals.compute_ns for index, totals in ran.totals.items()}


def test_a_failure_is_counted_and_brings_the_spans_so_far(tmp_path):
    text = "(float[N] x) => (float[2] y) { a = Neg(x) y = Add(a, w) }"
    path = onnx_file(tmp_path, text, w=np.float32([1, 2]))
    ran = run(path, "mock,reference", None, np.zeros(3, np.float32), traced=True)
    assert isinstance(ran.outcome, InputError)
    assert [(ran.totals[i].runs, ran.totals[i].failures) for i in range(2)] == [(1, 0), (1, 1)]
    assert [span.partition for span in ran.spans if span.kind == "run"] == [0, 1]
    assert ran.spans[-1].kind == "request"
