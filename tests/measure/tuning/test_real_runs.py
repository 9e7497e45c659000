"""Tuning with real engines and workers. Devices differ so widely that no busy machine can reorder them."""

import contextlib

import numpy as np
import pytest

import dinfer
from dinfer.backend import registry
from dinfer.errors import UsageError
from dinfer.testing import RemoteFaults, inject
from tests.measure.tuning.scripted import chain_file, layout, verdicts
from tests.runtime.test_state import accumulator
from tests.support.command import command
from tests.support.decoders import export
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, tflite_file
from tests.support.processes import running

TWO_MOCKS = {"backends": "auto,slow=mock,fast=mock", "options": {"mock.ops": "all", "slow.layer_ms": 25}}
X = {"x": floats(4)}


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("dinfer.measure.tuning.timing._MOST_ROUNDS", 3)


@pytest.fixture
def chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return chain_file(tmp_path, ["Sin"] * 3)


def wrong_in(layer):
    """Makes a backend's results 2% too large wherever that layer has a part in them."""

    def wrap(backend):
        real = backend.compile

        def compile_wrongly(subgraph):
            workload = real(subgraph)
            if layer in (each.name for each in subgraph.layers):
                right = workload.run
                workload.run = lambda *given: {
                    name: value * np.float32(1.02) for name, value in right(*given).items()
                }
            return workload

        backend.compile = compile_wrongly
        return backend

    return registry.wrapping("fast", wrap)


def test_a_fast_backend_loses_the_layer_that_it_gets_wrong(chain):
    with wrong_in("t1"), dinfer.load(chain, threads=1, tune_seconds=200, **TWO_MOCKS) as model:
        assert layout(model.plan) == "fast:0 slow:1 fast:2"
        assert_close(model.run(X), own_engine(chain, X))


def test_the_command_line_shows_the_rejection_and_takes_a_tolerance_and_a_sample(chain):
    np.save("x.npy", X["x"])
    flags = f"{chain} -c auto,slow=mock,fast=mock -O mock.ops=all -O slow.layer_ms=25"
    flags += " --tune-seconds 200 --sample x.npy"
    with wrong_in("t1"):
        first, second = (command(f"plan {flags}") for _ in range(2))
        loosened = command(f"run {flags} --tolerance 0.05 --threads 1 --json")
    assert ("Tuning [#" in first.err, "Tuning" in second.err) == (True, False)
    for shown in (" ".join(first.out.split()), " ".join(second.out.split())):
        assert "Less accurate: 't1' is off by" in shown
        assert "(0.02 of peak)" in shown
        assert "This plan" in shown
    assert "Tuned for throughput earlier, and cached." in second.out
    assert loosened.json["backends"] == ["fast"]


def test_a_run_tunes_once_however_often_it_loads(chain, cache):
    cache.parent.touch()  # so that nothing can be cached
    result = command(f"run {chain} -c auto,mock -O mock.ops=all -I 2 -P 2 -p -e")
    assert (result.status, result.err.count("timing the whole model")) == (0, 1)


def test_plain_auto_tries_what_is_installed_and_needs_none_of_it(chain, caplog):
    with inject("openvino") as faults:
        faults.add("discovery", error="persistent", message="no such device")
        with dinfer.load(chain, backends="auto", fallback=False) as model:
            assert_close(model.run(X), own_engine(chain, X))
        with pytest.raises(dinfer.Error, match="no such device"):
            dinfer.load(chain, backends="auto,openvino", fallback=False)
    assert "no such device" in verdicts(model.plan, "openvino")["every layer"]
    assert (layout(model.plan), "WARNING" in caplog.text) == ("onnxruntime:012", False)


def test_a_model_with_state_stays_on_its_engine_and_starts_fresh(tmp_path):
    path = tflite_file(tmp_path, accumulator(False))
    plan = command(f"plan {path} -c auto,mock -O mock.ops=all --stages 2 --json").json
    assert {stage["backend"] for stage in plan["stages"]} == {"litert"}
    assert ("the model keeps state" in plan["notes"][-1], plan["predicted"] is None) == (True, False)
    with dinfer.load(path, backends="auto,reference") as tuned, dinfer.load(path) as plain:
        inputs = {info.name: np.ones(info.shape, info.dtype) for info in plain.inputs}
        for _ in range(2):
            assert_close(tuned.run(inputs, sequence=1), list(plain.run(inputs, sequence=1).values()))


@pytest.mark.parametrize(
    ("layer", "random"), [("RandomUniformLike(x)", True), ("Dropout(x, ratio, off)", False)]
)
def test_only_answers_that_do_vary_rule_out_the_check(tmp_path, layer, random):
    text = f"(float[4] x) => (float[4] y) {{ r = {layer} y = Add(r, x) }}"
    path = onnx_file(tmp_path, text, ratio=np.float32(0.5), off=False)
    with dinfer.load(path, backends="auto,reference", optimize=False) as model:
        assert any("gives random answers" in note for note in model.plan.notes) == random
        assert [stage.backend for stage in model.plan.stages] == ["onnxruntime" if random else "reference"]


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("(float[n] x) => (float[3] y) { y = Reshape(x, three) }", "", "so give a sample"),
        ("(seq(float[2]) x) => (float[2] y) { y = SequenceAt(x, zero) }", "", "no inputs can be made up"),
        (
            "(float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }",
            "--shape x=400000000",
            "nothing is predicted",
        ),
        (
            """(float[2] x) => (float[2] y) { y = Loop(, yes, x) <body = again (int64 i, bool go, float[2] a)
            => (bool on, float[2] b) { on = Identity(go) b = Neg(a) }> }""",
            "",
            "nothing is predicted",
        ),
    ],
    ids=["picky", "no tensor", "large", "endless"],
)
def test_a_model_that_cannot_be_timed_is_still_planned(tmp_path, text, flags, said):
    path = onnx_file(tmp_path, text, three=np.int64([3]), zero=np.int64(0), yes=True)
    result = command(f"plan {path} {flags}")
    assert (result.status, said in " ".join(result.out.split()), "Predicted" in result.out) == (
        0,
        True,
        False,
    ), result


def test_a_sample_gives_the_typical_shapes(tmp_path):
    np.save(tmp_path / "x.npy", floats(1000))
    path = chain_file(tmp_path, ["Sin"] * 2, "n")
    plan = command(f"plan {path} --stages 2 --sample {tmp_path / 'x.npy'} --tune-seconds 0 --json").json
    assert (plan["partitions"][1]["layers"][0]["bytes"], plan["predicted"]) == (4000, None)


@pytest.mark.parametrize(
    "given",
    [
        {"goal": "speed"},
        {"tune_seconds": -1},
        {"tolerance": float("nan")},
        {"samples": floats(4)},
        {"pins": ["t0"]},
    ],
    ids=lambda given: next(iter(given)),
)
def test_settings_that_make_no_sense(chain, given):
    with pytest.raises(UsageError):
        dinfer.load(chain, backends="auto", **given)


@contextlib.contextmanager
def board(name, layer_ms):
    options = "-O", f"{name}.ops=all", "-O", f"{name}.layer_ms={layer_ms}"
    with running(
        "worker", "-c", f"{name}=mock", *options, "--listen", "127.0.0.1:0", "--allow-fault-injection"
    ) as worker:
        yield worker


def test_the_quicker_worker_gets_more_of_a_decoders_blocks(tmp_path):
    with board("npu", 0) as quick, board("npu", 3) as slow:
        flags = f"-c npu --remote {slow.address},{quick.address} --stages 2 --tune-seconds 200"
        plan = command(f"plan {export(tmp_path, 'optimum', blocks=4)} --generate {flags} --json").json
    cache = {stage["workers"][0]: stage["cache_bytes"] for stage in plan["stages"]}
    assert cache[quick.address] >= 3 * cache[slow.address]


def test_unlike_standalone_workers_and_one_that_crashes(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    path = chain_file(tmp_path, ["Sin"] * 6)
    with board("npu", 2) as quick, board("npu", 40) as slow:
        remote = f"--remote {slow.address},{quick.address}"
        plan = command(
            f"plan {path} -c npu {remote} --stages 2 --tune-seconds 200 --out plan.json --json"
        ).json
        assert [stage["workers"] for stage in plan["stages"]] == [[quick.address], [slow.address]]
        assert [layer["name"] for layer in plan["partitions"][1]["layers"] if "source" not in layer] == ["t5"]
        assert command(f"run {path} {remote} --plan plan.json --json").json["backends"] == ["npu"]

        with contextlib.closing(RemoteFaults(slow.address, standalone=True)) as faults:
            faults.fake_device("small", memory_bytes=10)
            assert (
                "cannot be cut to fit"
                in command(f"plan {path} -c npu --remote {quick.address},{slow.address}").err
            )
        with contextlib.closing(RemoteFaults(quick.address, standalone=True)) as faults:
            faults.add("execute", crash=True)
        plan = command(f"plan {path} -c auto,npu,onnxruntime --remote {quick.address} --json").json
    said = {each["backends"]: each["verdict"] for each in plan["tuning"]["candidates"]}
    assert (said["onnxruntime"], said["npu"].startswith("It failed")) == ("Chosen.", True)
    assert len(list(cache.glob("*.json"))) == 1
