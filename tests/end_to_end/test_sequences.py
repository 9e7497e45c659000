"""Served models that keep state. LiteRT judges each sequence, with an interpreter of its own."""

import json

import numpy as np
import psutil
import pytest
import tritonclient.http

import dinfer
from dinfer.testing import RemoteFaults
from tests.runtime.test_state import STATEFUL, accumulator
from tests.support import corpus, variables
from tests.support.command import command
from tests.support.engines import assert_identical, invoke, litert_interpreter
from tests.support.models import tflite_file
from tests.support.processes import wait_until
from tests.support.shared_server import workers_of
from tests.support.triton import add_model, stream, tensors

ONE = {"x": np.float32([1])}


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    """Its sums give 49, 64, 81 for ones. The published models are cut in two, on the same two workers."""

    def add(name, source, settings):
        add_model(shared.folder, name, source, files={"dinfer.yaml": f"threads: 1\nmax_batch: 4\n{settings}"})

    source = tflite_file(tmp_path_factory.mktemp("sum"), accumulator(False))
    for name, settings in {"sum": "", "two": "max_sequences: 2", "brief": "sequence_timeout: 0.2"}.items():
        add(name, source, f"replicas: 2\n{settings}")
    for name in STATEFUL if corpus.manifest()["models"] else ():
        add(name, corpus.path(name), "stages: 2")
    for form in variables.FORMS:
        add(form, variables.signatures_file(source.parent, form), "stages: 2")
    return shared.load()


@pytest.fixture
def client(server):
    with dinfer.Client(server.address) as opened:
        yield opened


def step(client, sequence, model="sum", **options):
    return client.infer(model, ONE, sequence=sequence, timeout=60, **options)["y"].item()


def open_sequences(client, name):
    return next(model["sequences"] for model in client.status()["models"] if model["name"] == name)


def held_by_workers(client):
    return sum(worker["sequences"] for worker in client.status()["workers"])


@pytest.mark.parametrize("name", STATEFUL)
def test_interleaved_sequences_sent_ahead_on_one_stream(server, client, name):
    judges = {sequence: litert_interpreter(corpus.path(name)) for sequence in (1, "1", 2)}
    infos, steps = server.plans[name].graph, []
    infos = [infos.tensors[tensor] for tensor in infos.inputs]
    with stream(server.address) as (streaming, answer):
        for number in range(12):
            sequence, inputs = list(judges)[number % 3], corpus.random_inputs(name, infos, number)
            flags = {"sequence_start": number < 3, "sequence_end": number >= 9}
            streaming.async_stream_infer(name, tensors(inputs), sequence_id=sequence, **flags)
            steps.append((sequence, inputs))
        for sequence, inputs in steps:
            result = answer()
            got = [result.as_numpy(output.name) for output in result.get_response().outputs]
            assert_identical(got, invoke(judges[sequence], inputs.values()))
    assert_identical(
        client.infer(name, inputs), invoke(litert_interpreter(corpus.path(name)), inputs.values())
    )
    wait_until(lambda: open_sequences(client, name) == held_by_workers(client) == 0)


@pytest.mark.parametrize("form", variables.FORMS)
def test_signatures_share_their_variables_within_a_sequence(client, tmp_path, form):
    path, rng = variables.signatures_file(tmp_path, form), np.random.default_rng(0)

    def check(judge, signature, **options):
        x = np.float32(rng.integers(1, 9, 2))
        got = client.infer(form if signature == "scale" else f"{form}.{signature}", {"x": x}, **options)
        assert_identical(got, [judge.get_signature_runner(signature)(x=x)["y"]])

    judges = {sequence: litert_interpreter(path) for sequence in "ab"}
    first = "set" if form == "no_start" else "add"
    for signature in (first, "scale", "add", "add", "negate", "scale", "set", "scale", "add", "scale"):
        for sequence, judge in judges.items():
            check(judge, signature, sequence=sequence)
    if form != "no_start":
        check(litert_interpreter(path), "add")
        check(litert_interpreter(path), "scale")
        check(litert_interpreter(path), "scale", sequence="a", sequence_start=True)
    assert [[each["name"] for each in client.metadata(form)[k]] for k in ("inputs", "outputs")] == [
        ["x"],
        ["y"],
    ]
    for sequence, signature in zip("ab", ("negate", "scale"), strict=True):
        check(judges[sequence], signature, sequence=sequence, sequence_end=True)
    wait_until(lambda: open_sequences(client, f"{form}.add") == held_by_workers(client) == 0)


def test_a_sequence_goes_on_from_any_client(server, client, tmp_path):
    (tmp_path / "x.json").write_text(json.dumps([1]))
    line = f"infer sum -u {server.address} -d {tmp_path}/x.json --json --version 1 --sequence 7"
    assert command(f"{line} --sequence-start").json["outputs"][0]["data"] == [49]
    with tritonclient.http.InferenceServerClient(server.http_address) as rest:
        assert rest.infer("sum", tensors(ONE, tritonclient.http), sequence_id=7).as_numpy("y") == 64
    assert step(client, 7, sequence_start=False) == 81
    assert command(f"{line} --sequence-end").json["outputs"][0]["data"] == [100]
    assert "has no sequence 7" in command(line).err


def test_only_a_start_gives_fresh_state(client):
    assert [step(client, "a"), step(client, "a"), step(client, "a", sequence_start=True)] == [49, 64, 49]
    with pytest.raises(dinfer.Error, match="has the shape"):
        client.infer("sum", {"x": np.float32([1, 1])}, sequence="a")
    assert step(client, "a", sequence_end=True) == 64
    with pytest.raises(dinfer.Error, match="must set sequence_start"):
        step(client, "a", sequence_start=False)


def test_an_idle_sequence_ends(client):
    step(client, 1, "brief")
    wait_until(lambda: open_sequences(client, "brief") == held_by_workers(client) == 0)
    with pytest.raises(dinfer.Error, match=r"idle for over 0\.2 s"):
        step(client, 1, "brief")


def test_the_cap_refuses_a_new_sequence_and_spares_the_open_ones(client):
    assert [step(client, 1, "two"), step(client, 2, "two")] == [49, 49]
    with pytest.raises(dinfer.Error, match="its limit of 2 sequences") as raised:
        step(client, 3, "two")
    assert raised.value.code == "RESOURCE_EXHAUSTED"
    assert [step(client, sequence, "two", sequence_end=True) for sequence in (1, 3, 2)] == [64, 49, 64]


@pytest.mark.parametrize("fault", [{"error": "transient"}, {"error": "persistent"}, {"hang": True}], ids=str)
def test_no_step_follows_one_that_failed_or_was_given_up(server, client, fault):
    step(client, "b")
    with RemoteFaults(server.address) as faults:
        faults.add("execute", nth=1, **fault)
        with pytest.raises(dinfer.Error):
            client.infer("sum", ONE, sequence="b", timeout=1 if "hang" in fault else 60)
    with pytest.raises(dinfer.Error, match="The state of sequence 'b' is lost"):
        step(client, "b")
    assert step(client, "b", sequence_start=True, sequence_end=True) == 49


def test_a_killed_worker_loses_its_own_sequences_and_their_places_are_free_again(client):
    def outcome(sequence):
        try:
            return step(client, sequence, "two")
        except dinfer.Error as error:
            return error.code if "is lost, since its worker failed" in str(error) else error

    def one_on_each():  # a worker that has just failed is passed over for a moment
        assert [step(client, sequence, "two", sequence_start=True) for sequence in (1, 2)] == [49, 49]
        now = workers_of(client, "two")
        return [worker["sequences"] for worker in now] == [1, 1] and now

    workers = wait_until(one_on_each)
    psutil.Process(workers[0]["pid"]).kill()
    outcomes = {outcome(sequence): sequence for sequence in (1, 2)}
    assert outcomes.keys() == {64, "FAILED_PRECONDITION"}

    def replaced():
        now = workers_of(client, "two")
        return len(now) == 2 and all(w["reachable"] and w["pid"] != workers[0]["pid"] for w in now)

    wait_until(replaced, 60)
    assert outcome(outcomes["FAILED_PRECONDITION"]) == "FAILED_PRECONDITION"
    assert [outcome(3), outcome(outcomes[64])] == [49, 81]
