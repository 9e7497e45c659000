"""Stages, replicas, threads and predictions from measured times, on a scripted bench."""

import pytest

import dinfer
from tests.measure.tuning.scripted import Script, ScriptedBench, chain_file, layout

THROUGHPUT, LATENCY = {"goal": "throughput"}, {"goal": "latency"}


@pytest.fixture
def chain(tmp_path):
    return chain_file(tmp_path)


def sizes(plan):
    return [(stage.replicas, stage.threads) for stage in plan.stages]


def test_stages_are_balanced_by_time_and_not_by_estimates(chain):
    bench = ScriptedBench(onnxruntime=Script(ms_of={0: 7}))
    assert layout(bench.plan(chain, "onnxruntime", stages=2)) == "onnxruntime:0123 onnxruntime:4567"
    assert not bench.opened
    plan = bench.plan(chain, "onnxruntime", stages=2, tuning=THROUGHPUT)
    assert layout(plan) == "onnxruntime:0 onnxruntime:1234567"
    assert [stage.seconds for stage in plan.stages] == pytest.approx([0.007, 0.007])


def test_as_many_stages_as_are_asked_for(tmp_path):
    long = chain_file(tmp_path, ["Sin"] * 70)
    assert len(ScriptedBench().plan(long, "onnxruntime", stages=66, tuning=THROUGHPUT).stages) == 66


def test_a_slow_worker_gets_less_of_the_model(tmp_path):
    npu = Script(addresses={"slow:1": 3, "a:1": 1, "b:1": 1, "c:1": 1}, busy=0)
    plan = ScriptedBench(npu=npu).plan(chain_file(tmp_path, ["Sin"] * 40), "npu", stages=4)
    layers = {plan.stages[each.stage].workers: len(each.subgraph.layers) for each in plan.partitions}
    assert layers == {("a:1",): 12, ("b:1",): 12, ("c:1",): 12, ("slow:1",): 4}
    assert plan.findings.predicted.requests_per_second == pytest.approx(1 / 0.012, rel=0.01)
    assert plan.findings.predicted.latency_seconds == pytest.approx(0.048, rel=0.01)
    assert plan.findings.replicated.requests_per_second == pytest.approx((3 + 1 / 3) / 0.040, rel=0.01)


def test_unlike_replicas_add_up(chain):
    plan = ScriptedBench(npu=Script(addresses={"a:1": 1, "slow:1": 4})).plan(chain, "npu", predict=True)
    assert plan.findings.predicted.requests_per_second == pytest.approx(1 / 0.008 + 1 / 0.032, rel=0.01)


def test_stages_that_share_a_worker_take_turns(chain):
    found = (
        ScriptedBench(npu=Script(addresses={"a:1": 1})).plan(chain, "npu", stages=4, predict=True).findings
    )
    for prediction in (found.predicted, found.replicated):
        assert prediction.requests_per_second == pytest.approx(1 / 0.008, rel=0.01)


def test_unlike_devices_make_a_pipeline_for_throughput_but_not_for_latency(chain):
    bench = ScriptedBench(npu=Script(1, addresses={"a:1": 1}), dsp=Script(3, addresses={"b:1": 1}))
    plan = bench.plan(chain, "auto,npu,dsp", tuning=THROUGHPUT)
    assert layout(plan) in ("npu:012345 dsp:67", "dsp:01 npu:234567")
    assert [each.backends.count(">") for each in plan.findings.candidates if each.chosen] == [1]
    assert layout(bench.plan(chain, "auto,npu,dsp", tuning=LATENCY)) == "npu:01234567"
    capped = bench.plan(chain, "auto,npu,dsp", constraints={"max_partitions": 1})
    assert [each.backends for each in capped.findings.candidates if each.chosen] == ["npu"]
    assert layout(capped) == "npu:01234567"


def test_a_pipeline_of_devices_must_beat_all_the_cores(chain):
    bench = ScriptedBench(cores=8, npu=Script(addresses={"a:1": 1}), dsp=Script(addresses={"b:1": 1}))
    assert layout(bench.plan(chain)) == "onnxruntime:01234567"


@pytest.mark.parametrize(("cores", "busy", "replicas"), [(8, 1, [6, 2]), (None, 1, [3, 1]), (2, 0, [3, 1])])
def test_a_slower_stage_gets_more_replicas(chain, cores, busy, replicas):
    bench = ScriptedBench(cores, npu=Script(3, refuses=range(4, 8), busy=busy))
    plan = bench.plan(chain, "npu,onnxruntime", tuning=THROUGHPUT, constraints={"keep_slivers": True})
    assert [stage.replicas for stage in plan.stages] == replicas


@pytest.mark.parametrize(
    ("parallel", "tuning", "given", "expected"),
    [
        (True, LATENCY, {}, (1, 4)),
        (False, LATENCY, {}, (4, 1)),
        (True, THROUGHPUT, {}, (4, 1)),
        (True, LATENCY, {"threads": 2}, (2, 2)),
        (True, THROUGHPUT, {"replicas": 3}, (3, 1)),
    ],
)
def test_threads_against_replicas(chain, parallel, tuning, given, expected):
    bench = ScriptedBench(onnxruntime=Script(parallel=parallel))
    assert sizes(bench.plan(chain, "onnxruntime", tuning=tuning, **given)) == [expected]


@pytest.mark.parametrize(("size", "near"), [(4, False), (10**6, True)])
def test_on_a_cluster_a_wide_boundary_stays_on_one_host(tmp_path, size, near):
    plan = ScriptedBench(cores=None, onnxruntime=Script(40)).plan(
        chain_file(tmp_path, ["Sin"] * 2, size),
        "onnxruntime",
        stages=2,
        tuning={"tune_seconds": 2, **THROUGHPUT},
    )
    assert [stage.near_previous for stage in plan.stages] == [False, near]


def test_a_prediction_alone_changes_nothing(chain):
    bench = ScriptedBench(onnxruntime=Script(ms_of={0: 7}))
    plain, timed = (bench.plan(chain, "onnxruntime", stages=2, predict=predict) for predict in (False, True))
    assert (layout(timed), sizes(timed), timed.notes) == (layout(plain), sizes(plain), ())
    assert timed.findings.predicted.requests_per_second == pytest.approx(2 / 0.010, rel=0.01)
    assert timed.findings.replicated.requests_per_second == pytest.approx(4 / 0.014, rel=0.01)


def test_the_smallest_worker_s_report_cuts_the_model(tmp_path):
    bench = ScriptedBench(onnxruntime=Script(memory=1000))
    with pytest.raises(dinfer.Error, match=r"cannot be cut to fit: the layer 't0'.* has 1,000"):
        bench.plan(chain_file(tmp_path, size=1000), "onnxruntime")
