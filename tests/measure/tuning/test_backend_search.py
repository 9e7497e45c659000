"""What `auto` chooses, on a scripted bench."""

import logging
import re

import numpy as np
import pytest

from dinfer.errors import BackendError, InputError, TransientError, UnavailableError
from dinfer.ir.dialects.files import read_model
from dinfer.measure.tuning.accuracy import inaccuracy
from dinfer.serving.gateway.monitoring.outline import outline_of
from tests.measure.tuning.scripted import Script, ScriptedBench, chain_file, layout, verdicts

WHOLE = "every layer"
AT_HOME = "onnxruntime:01234567"
SAMPLE = {"x": np.float32([0.5, -0.25, 1, 0])}


@pytest.fixture
def chain(tmp_path):
    return chain_file(tmp_path)


def quick_on(*layers, **more):
    return Script(2, dict.fromkeys(layers, 0.1), **more)


def test_the_fastest_backend_wins_and_the_rest_say_why_not(chain):
    plan = ScriptedBench(npu=Script(0.2), dsp=Script(0.5), old=Script(5), none=Script(refuses=range(8))).plan(
        chain
    )
    assert layout(plan) == "npu:01234567"
    assert [(c.backends, c.seconds) for c in plan.findings.candidates if c.chosen] == [
        ("npu", pytest.approx(0.0016))
    ]
    for name in ("dsp", "old", "onnxruntime"):
        assert verdicts(plan, name) == {WHOLE: "Slower."}
    assert verdicts(plan, "none") == {WHOLE: "It runs none: it is scripted to refuse."}
    assert [choice.name for choice in plan.backends] == ["npu", "onnxruntime", "reference"]


def test_a_gain_that_could_be_noise_changes_nothing(chain):
    plan = ScriptedBench(npu=Script(0.98)).plan(chain)
    assert (layout(plan), verdicts(plan, "npu")) == (AT_HOME, {WHOLE: "Too small a gain."})
    assert plan.findings.predicted == plan.findings.replicated


@pytest.mark.parametrize(
    ("link_ms", "most", "expected"),
    [
        (0.01, None, "npu:012 onnxruntime:34 dsp:567"),
        (0.01, 2, "npu:012 onnxruntime:34567"),
        (0.01, 1, AT_HOME),
        (5, None, AT_HOME),
    ],
)
def test_each_segment_goes_where_it_is_fastest_if_the_boundaries_pay(chain, link_ms, most, expected):
    dsp = Script(3, dict.fromkeys((5, 6, 7), 0.3))
    bench = ScriptedBench(link_ms=link_ms, npu=quick_on(0, 1, 2), dsp=dsp)
    assert layout(bench.plan(chain, constraints={"max_partitions": most})) == expected


def test_a_backend_that_lacks_a_layer_can_win_the_others(chain):
    plan = ScriptedBench(npu=Script(0.1, refuses=[4])).plan(chain)
    assert layout(plan) == "npu:0123 onnxruntime:4 npu:567"


def test_each_backend_that_is_left_out_has_a_verdict_for_the_status(chain):
    scripts = {"npu": Script(0.1), "dsp": Script(2, refuses=[4]), "none": Script(refuses=range(8))}
    assert sorted(outline_of(ScriptedBench(**scripts).plan(chain))["notes"]) == [
        "auto left out dsp. It gains too little on the parts that it can run. "
        "It refuses 1 layer, such as 't4': it is scripted to refuse.",
        "auto left out none. It runs none: it is scripted to refuse.",
        "auto left out onnxruntime. Slower.",
    ]
    hurried = ScriptedBench(**scripts).plan(chain, tuning={"tune_seconds": 0})
    assert verdicts(hurried, "npu") == {WHOLE: "It could not be timed."}


def test_a_slower_backend_is_passed_over_when_the_first_layer_is_not_the_engine_s(chain):
    bench = ScriptedBench(onnxruntime=Script(refuses=[0]), reference=Script(10, {0: 0.5}), npu=Script(1.05))
    assert layout(bench.plan(chain, constraints={"keep_slivers": True})) == "reference:0 onnxruntime:1234567"


def test_the_engine_takes_only_what_those_named_cannot(chain):
    plan = ScriptedBench(a=Script(3, refuses=[7]), b=Script(5, refuses=[7])).plan(chain, "auto,a,b")
    assert layout(plan) == "a:0123456 onnxruntime:7"
    assert verdicts(plan, "onnxruntime") == {WHOLE: "It is not among those named."}


def test_a_pin_outranks_speed(chain):
    plan = ScriptedBench(npu=Script(0.1), dsp=Script(9)).plan(chain, constraints={"pins": {"t7": "dsp"}})
    assert layout(plan) == "npu:0123456 dsp:7"


@pytest.mark.parametrize(
    ("ms", "boards", "goal", "best"),
    [(0.5, 1, "latency", "npu"), (0.5, 1, "throughput", "onnxruntime"), (2, 12, "throughput", "npu")],
)
def test_for_throughput_the_number_of_workers_counts(chain, ms, boards, goal, best):
    npu = Script(ms, addresses={f"board{n}:1": 1 for n in range(boards)})
    plan = ScriptedBench(cores=4, npu=npu).plan(chain, tuning={"goal": goal})
    assert layout(plan) == f"{best}:01234567"
    assert (
        plan.findings.predicted.requests_per_second >= plan.findings.replicated.requests_per_second
        or goal == "latency"
    )


def test_a_wrong_backend_keeps_only_the_segments_that_it_gets_right(chain):
    plan = ScriptedBench(npu=Script(0.1, errors={5: 0.01})).plan(chain)
    assert layout(plan) == "npu:01234 onnxruntime:5 npu:67"
    said = verdicts(plan, "npu")
    assert list(said) == [WHOLE, "the layer 't5'"]
    assert re.fullmatch(
        r"Less accurate: 't5' is off by 0\.01 \(.* of peak\), where the format's own engine is exact\.",
        said["the layer 't5'"],
    )


def test_nothing_falls_back_to_a_rejected_backend(chain):
    plan = ScriptedBench(npu=Script(0.1, errors=dict.fromkeys(range(8), 0.01))).plan(chain)
    assert layout(plan) == AT_HOME
    assert [choice.name for choice in plan.backends] == ["onnxruntime", "reference"]


@pytest.mark.parametrize(("error", "accepted"), [(-0.012, True), (0.03, False)])
def test_a_candidate_may_be_about_as_wrong_as_the_engine(chain, error, accepted):
    bench = ScriptedBench(onnxruntime=Script(errors={7: 0.01}), npu=Script(0.1, errors={7: error}))
    assert (bench.plan(chain).partitions[-1].backend == "npu") == accepted


def test_errors_that_pass_alone_may_not_pile_up(chain):
    plan = ScriptedBench(npu=Script(0.1, errors=dict.fromkeys(range(8), 2e-5))).plan(
        chain, tuning={"samples": SAMPLE}
    )
    assert verdicts(plan, "npu")[WHOLE].startswith("Less accurate")
    assert 0 < 2e-5 * len(plan.partitions[-1].subgraph.layers) <= 1e-4 * 0.5 + 1e-6  # the peak is under 0.5
    assert [each.backend for each in plan.partitions] == ["onnxruntime", "npu"]


@pytest.mark.parametrize(("tolerance", "whole"), [(None, False), (0.001, False), (0.2, True)])
def test_a_tolerance_loosens_the_check(chain, tolerance, whole):
    plan = ScriptedBench(npu=Script(0.1, errors={5: 0.01})).plan(chain, tuning={"tolerance": tolerance})
    assert (layout(plan) == "npu:01234567") == whole


@pytest.mark.parametrize("tolerance", [None, 0.001])
def test_outputs_that_hide_an_error_from_made_up_inputs_prove_nothing(tmp_path, tolerance):
    classifier = chain_file(tmp_path, ["Sin"] * 6 + ["Exp", "Sign"])
    plan = ScriptedBench(npu=Script(0.1, errors={0: 0.3})).plan(classifier, tuning={"tolerance": tolerance})
    assert layout(plan) == "onnxruntime:0 npu:1234567"
    assert "agree on made-up inputs, but those of the layer 't0' do not" in verdicts(plan, "npu")[WHOLE]


def test_with_samples_it_is_their_outputs_that_count(tmp_path):
    classifier = chain_file(tmp_path, ["Sin"] * 7 + ["Sign"])
    far, near = {"x": np.float32([1, -1, 2, -2])}, {"x": np.float32([1, -1, 2, -0.1])}
    bench = ScriptedBench(npu=Script(0.1, errors={0: 0.3}))
    assert layout(bench.plan(classifier, tuning={"samples": [far]})) == "npu:01234567"
    assert all((each == far["x"]).all() for each in bench.inputs)
    assert layout(bench.plan(classifier, tuning={"samples": [far, near]})) == "onnxruntime:0 npu:1234567"


def test_a_sample_that_does_not_suit_is_an_error(chain):
    with pytest.raises(InputError, match="'x'"):
        ScriptedBench(npu=Script()).plan(chain, tuning={"samples": {"x": np.float32([1])}})
    bench = ScriptedBench(onnxruntime=Script(failures={0: InputError("out of range")}), npu=Script())
    with pytest.raises(InputError, match="refuses a sample: out of range"):
        bench.plan(chain, tuning={"samples": SAMPLE})
    assert "give a sample (out of range)" in bench.plan(chain).notes[0]


@pytest.mark.parametrize("failure", [BackendError("no such mode"), ZeroDivisionError("no such mode")])
def test_a_backend_that_fails_loses_only_that_segment(chain, failure):
    plan = ScriptedBench(npu=Script(0.1, failures={7: failure})).plan(chain)
    assert layout(plan) == "npu:0123456 onnxruntime:7"
    assert re.match("It failed: .*no such mode", verdicts(plan, "npu")[WHOLE])


def test_a_transient_failure_is_tried_again(chain):
    class Once(dict):
        def get(self, number):
            return self.pop(number, None)

    assert (
        layout(ScriptedBench(npu=Script(0.1, failures=Once({3: TransientError("busy")}))).plan(chain))
        == "npu:01234567"
    )


def test_a_backend_that_takes_its_worker_down_is_not_tried_again(chain, cache):
    bench = ScriptedBench(npu=Script(0.1, failures={7: UnavailableError("the worker died")}))
    plan = bench.plan(chain)
    assert (layout(plan), verdicts(plan, "npu")) == (AT_HOME, {WHOLE: "It failed: the worker died"})
    assert (bench.opened.count("npu"), cache.exists()) == (1, False)


def test_a_model_that_fails_is_planned_by_the_order(chain, cache):
    plan = ScriptedBench(onnxruntime=Script(failures={2: BackendError("broken")}), npu=Script(0.1)).plan(
        chain
    )
    assert (layout(plan), cache.exists()) == (AT_HOME, False)
    assert plan.notes == ("The model could not be measured: it failed: broken.",)


@pytest.mark.parametrize("seconds", [0, 0.01, 0.1, 0.3, 1, 3, 20])
@pytest.mark.parametrize("judge_ms", [10, 2000])
def test_the_budget_holds_and_no_unchecked_candidate_wins(chain, seconds, judge_ms):
    bench = ScriptedBench(reference=Script(judge_ms), npu=Script(0.1, errors={5: 0.01}))
    plan = bench.plan(chain, tuning={"tune_seconds": seconds})
    assert bench.now <= seconds + max(judge_ms / 1000, 0.05)  # a run that has begun goes on
    assert all(
        each.backend != "npu" or "t5" not in each.subgraph.tensors.keys() - each.subgraph.inputs
        for each in plan.partitions
    )
    assert layout(plan) == "npu:01234 onnxruntime:5 npu:67" or "--tune-seconds gives more" in plan.notes[-1]


def test_progress_is_shown_as_a_bar_that_grows(chain, caplog):
    with caplog.at_level(logging.INFO, "dinfer.measure.tuning"):
        ScriptedBench(npu=Script(0.1)).plan(chain)
    filled = [len(re.fullmatch(r"Tuning \[(#*)-*\] \w.*", line)[1]) for line in caplog.messages]
    assert 3 < len(filled) < 12
    assert filled == sorted(set(filled))


def test_a_verdict_quotes_no_value_since_the_status_shows_it(chain):
    right, wrong = ([{"t5": np.float32([value])}] for value in (4321, np.nan))
    flaw = inaccuracy(read_model(chain), ["t5"], wrong, right, right, None)
    assert "in 1 of 1 places" in flaw
    assert "4321" not in flaw
