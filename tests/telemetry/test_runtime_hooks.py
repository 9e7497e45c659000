"""What hosts and drivers do for serving: times, totals, priorities, sequences and spans."""

import threading
from collections import Counter
from queue import SimpleQueue

import numpy as np
import pytest
from dinfer.runtime.driver import Driver, Job
from dinfer.transport.handles import HandleStore
from dinfer.transport.memcopy import MemCopyWorkload

import dinfer
from dinfer.backend.registry import parse_choices
from dinfer.errors import InputError, ModelError
from dinfer.runtime.encoding import decode_message, encode_message
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.wiring import wire
from dinfer.wire.generated import workload_pb2 as pb
from tests.runtime.test_state import accumulator
from tests.support.models import onnx_file, tflite_file

DIAMOND = "(float[N] x) => (float[N] y) { a = Neg(x) b = Sin(a) c = Cos(a) y = Add(b, c) }"
ONE = {"x": np.float32([1])}


class Encoded:
    """A link through the protobuf form."""

    def __init__(self, receiver, store):
        self.receiver, self.store = receiver, store

    def send(self, message):
        encode_message(message, proto := pb.Message(), lambda *both: self.store.export(*both, "", False))
        self.receiver.send(decode_message(proto, MemCopyWorkload(self.store)))


class Cluster:
    """A host for each stage, and two drivers."""

    def __init__(self, path, store, backends="reference", options=None, stages=None):
        with dinfer.load(
            path, backends=backends, options=options, stages=stages, optimize=False, keep_slivers=True
        ) as model:
            plan = model.plan
        self.wiring, specs = wire(plan, "model")
        self.links = {}
        self.driver, self.other = Driver("one", self.links), Driver("other", self.links)
        choices = {choice.name: choice for choice in parse_choices(backends, options)}
        self.hosts = {
            f"host {index}": PartitionHost(
                f"host {index}", stage.backend, choices[stage.backend].create(), self.links
            )
            for index, stage in enumerate(plan.stages)
        }
        for peer, receiver in {"one": self.driver, "other": self.other, **self.hosts}.items():
            self.links[peer] = Encoded(receiver, store)
        for partition, spec in zip(plan.partitions, specs, strict=True):
            self.hosts[f"host {partition.stage}"].load(spec, 1)

    def submit(self, finish, inputs=ONE, driver=None, **fields):
        job = Job(self.wiring, inputs, ("y",), **fields)
        (driver or self.driver).submit(job, [(host,) for host in self.hosts], finish)
        return job

    def run(self, *arguments, **fields):
        job = self.submit((outcomes := SimpleQueue()).put, *arguments, **fields)
        return job, outcomes.get(timeout=30)

    def step(self, sequence, starts=False, driver=None):
        outcome = self.run(ONE, driver, sequence=sequence, sequence_starts=starts)[1]
        return outcome if isinstance(outcome, dinfer.Error) else outcome["y"].item()

    def totals(self):
        loaded = (each for host in self.hosts.values() for each in host.partitions)
        return {each.spec.key.position: each.totals for each in loaded}

    def live_sequences(self):
        return sum(host.live_sequences for host in self.hosts.values())


@pytest.fixture
def cluster():
    made, store = [], HandleStore()
    yield lambda path, **settings: made.append(Cluster(path, store, **settings)) or made[-1]
    for each in made:
        for host in each.hosts.values():
            host.close()
    store.close()


@pytest.fixture
def diamond(cluster, tmp_path):
    """Each layer is a partition: 0 feeds 1 and 2, which 3 joins."""
    options = {"ends.ops": "Neg,Add", "left.ops": "Sin", "right.ops": "Cos", "left.layer_ms": 20}
    return cluster(onnx_file(tmp_path, DIAMOND), backends="ends=mock,left=mock,right=mock", options=options)


def test_a_job_has_the_times_of_its_longest_path_and_each_partition_its_totals(diamond):
    job, outcome = diamond.run({"x": np.zeros(5, np.float32)})
    assert outcome["y"].tolist() == [1] * 5
    totals = diamond.totals()
    longer = max(totals[1], totals[2], key=lambda each: each.queue_ns + each.compute_ns)
    path = [totals[0], longer, totals[3]]
    assert job.compute_ns == sum(each.compute_ns for each in path)
    assert job.queue_ns == sum(each.queue_ns for each in path) > 0
    assert job.compute_ns + job.queue_ns >= 20e6
    assert [(totals[i].runs, totals[i].boundary_bytes) for i in range(4)] == [
        (1, 0),
        (1, 20),
        (1, 20),
        (1, 40),
    ]
    assert job.spans == []


@pytest.mark.parametrize("layers", [False, True])
def test_each_span_reaches_the_driver_once(diamond, layers):
    job, _ = diamond.run({"x": np.zeros(5, np.float32)}, trace_context="yes", layers=layers)
    kinds = Counter(span.kind for span in job.spans)
    assert kinds == {"request": 1, "queue": 4, "run": 4, "memcopy": 6} | (
        {"layer": 4, "profiler": 8} if layers else {}
    )
    copies = [span for span in job.spans if span.kind == "memcopy"]
    assert {(span.name, span.source_partition, span.partition) for span in copies} == {
        ("x", None, 0), ("a", 0, 1), ("a", 0, 2), ("b", 1, 3), ("c", 2, 3), ("y", 3, None),
    }  # fmt: skip
    assert {(span.bytes, span.way) for span in copies} == {(20, "inline")}
    runs = {span.partition: span.duration_ns for span in job.spans if span.kind == "run"}
    assert runs == {index: totals.compute_ns for index, totals in diamond.totals().items()}


def test_a_failure_is_counted_and_brings_the_spans_so_far(cluster, tmp_path):
    text = "(float[N] x) => (float[2] y) { a = Neg(x) y = Add(a, w) }"
    path = onnx_file(tmp_path, text, w=np.float32([1, 2]))
    hosts = cluster(path, backends="mock,reference")
    job, outcome = hosts.run({"x": np.zeros(3, np.float32)}, trace_context="yes")
    assert isinstance(outcome, InputError)
    assert [(hosts.totals()[i].runs, hosts.totals()[i].failures) for i in range(2)] == [(1, 0), (1, 1)]
    assert [span.partition for span in job.spans if span.kind == "run"] == [0, 1]
    assert job.spans[-1].kind == "request"


def hold(hosts):
    """Keeps the next run waiting. Gives the events that say it has begun, and that let it go on."""
    begun, go = threading.Event(), threading.Event()
    loaded = next(
        each for host in hosts.hosts.values() for each in host.partitions if each.spec.key.position == 0
    )
    real = loaded.run
    loaded.run = lambda *arguments: (begun.set(), go.wait(30), real(*arguments))[-1]
    return begun, go


def test_the_highest_priority_goes_first_and_equals_keep_their_order(cluster, tmp_path):
    hosts, finished = cluster(onnx_file(tmp_path, DIAMOND)), SimpleQueue()
    begun, go = hold(hosts)
    hosts.submit(lambda _: None)
    assert begun.wait(30)
    for place, priority in enumerate([0, 2, 2**40, 1, 0, 2, 1]):
        hosts.submit(lambda _, place=place: finished.put(place), priority=priority)
    assert hosts.hosts["host 0"].queued == 7
    go.set()
    assert [finished.get(timeout=30) for _ in range(7)] == [3, 6, 1, 5, 2, 0, 4]


@pytest.fixture(params=[False, True], ids=["state as data", "hidden state"])
def summing(cluster, tmp_path, request):
    return cluster(tflite_file(tmp_path, accumulator(request.param)), backends="litert", stages=9)


def test_a_later_step_of_an_unknown_sequence_never_starts_fresh(summing):
    assert [summing.step("a", starts=True), summing.step("a")] == [49, 64]
    refusal = summing.step("b")
    assert isinstance(refusal, ModelError)
    assert "The state of this sequence is gone from partition 0 of 'model'" in str(refusal)
    assert summing.live_sequences() == 1
    summing.driver.end_sequence("a", summing.hosts)
    assert summing.live_sequences() == 0
    assert isinstance(summing.step("a"), ModelError)


def test_an_end_that_overtakes_a_step_leaves_no_state(summing):
    begun, go = hold(summing)
    summing.submit((outcomes := SimpleQueue()).put, sequence="a", sequence_starts=True)
    assert begun.wait(30)
    summing.driver.end_sequence("a", summing.hosts)
    go.set()
    assert outcomes.get(timeout=30)["y"] == 49
    assert summing.live_sequences() == 0


def test_each_driver_has_its_own_sequences_which_go_with_its_link(summing):
    assert [summing.step("a", True), summing.step("a", True, summing.other)] == [49, 49]
    assert summing.live_sequences() == 2
    del summing.links["other"]
    for host in summing.hosts.values():
        host.peer_lost("other")
    assert (summing.live_sequences(), summing.step("a")) == (1, 64)
