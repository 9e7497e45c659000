"""Streams through a decoder in this process, against a plain onnxruntime loop."""

import contextlib
import random
import threading
from functools import partial

import numpy as np
import onnx
import pytest

from dinfer.errors import BackendError, UnavailableError
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.generation.local import open_decoder
from dinfer.serving.generation.scheduler import Sampling, Scheduler, Stream
from dinfer.serving.generation.steps import Abilities, Steps
from dinfer_workers.backends.onnxruntime.backend import _Session
from tests.support import decoders
from tests.support.decoders import KINDS, VOCABULARY, greedy


class Collected(Stream):
    def __init__(self, prompt, max_tokens, leaves_after=None, on_token=lambda: None):
        super().__init__(prompt, max_tokens, Sampling())
        self.prompt, self.leaves_after, self.on_token = prompt, leaves_after, on_token
        self.got, self.error, self.ended = [], None, threading.Event()

    def is_cancelled(self):
        return len(self.got) == self.leaves_after

    def take(self, token):
        self.got.append(token)
        self.on_token()
        return True

    def end(self, error):
        self.error = error
        self.ended.set()

    def result(self):
        assert self.ended.wait(60)
        assert self.error is None or self.is_cancelled(), self.error
        return self.got


@contextlib.contextmanager
def scheduling(folder, **options):
    settings = LoadSettings().overridden({"threads": 1, "fallback": False, **options})
    with open_decoder(folder, settings) as (executor, routed, generation):
        steps = partial(Steps, executor, routed, generation.decoder)
        yield Scheduler(steps, generation.decoder, generation.abilities), generation


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def check_alone(scheduler, folder, length=70, tokens=12):
    scheduler.submit(stream := Collected(prompt_of(length), tokens))
    assert stream.result() == greedy(folder, stream.prompt, tokens)


def check_a_crowd(scheduler, folder, count=10, longest=90):
    """Each new token may let another stream join, and some leave before their end."""
    draw, lock = random.Random(1), threading.Lock()

    def let_one_join(chance=0.3):
        with lock:
            stream = later.pop() if later and draw.random() < chance else None
        if stream:
            scheduler.submit(stream)

    streams = [
        Collected(prompt_of(draw.randint(1, longest), n), 14, draw.choice([None, 2, 5, 9]), let_one_join)
        for n in range(count)
    ]
    later = streams[::-1]
    for stream in streams:
        if stream in later:
            let_one_join(chance=1)
        stream.result()
    for stream in streams:
        assert stream.got == greedy(folder, stream.prompt, stream.leaves_after or 14)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return {kind: decoders.export(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_the_judge_is_varied_and_heeds_the_first_token(exported, kind):
    prompt = prompt_of(40)
    tokens = greedy(exported[kind], prompt, 20)
    assert len(set(tokens)) > 10
    assert tokens != greedy(exported[kind], [3, *prompt[1:]], 20)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_onnxruntimes(exported, kind, stages):
    with scheduling(exported[kind], stages=stages, max_streams=4) as (scheduler, generation):
        assert generation.abilities == Abilities(64, True, VOCABULARY)
        assert generation.decoder.in_place == (kind == "genai")
        assert generation.token_bytes == 6 * 2 * decoders.KV_HEADS * decoders.HEAD * 4
        scheduler.reroute(min(stages, 2))
        check_alone(scheduler, exported[kind])
        check_a_crowd(scheduler, exported[kind])


@pytest.mark.parametrize("kind", ["genai", "optimum"])
def test_a_stream_may_fill_its_context(tmp_path, kind):
    folder = decoders.export(tmp_path, kind, blocks=2, context=80)
    with scheduling(folder, optimize=False, stages=2) as (scheduler, _):
        check_alone(scheduler, folder, length=66, tokens=14)


@pytest.mark.parametrize("kind", ["genai", "optimum"])
def test_float16(tmp_path, kind):
    folder = decoders.export(tmp_path, kind, blocks=2, dtype=np.float16)
    with scheduling(folder, stages=2) as (scheduler, generation):
        assert generation.abilities == Abilities(64, True, VOCABULARY)
        check_alone(scheduler, folder, length=10)


def test_no_piece_of_a_prompt_is_one_token(exported, monkeypatch):
    counts, run = [], Steps.run
    with scheduling(exported["genai"]) as (scheduler, _):
        monkeypatch.setattr(Steps, "run", lambda *x: counts.append(len(x[2][0])) or run(*x))
        check_alone(scheduler, exported["genai"], length=129, tokens=2)
    assert counts == [64, 63, 2, 1]


def test_a_backend_that_cannot_write_in_place_gets_only_the_columns_with_tokens(exported, monkeypatch):
    spare, run = set(), _Session.run

    def record(session, inputs):
        used = inputs["attention_mask"].shape[1] - inputs["input_ids"].shape[1]
        spare.update(array.shape[2] - used for name, array in inputs.items() if name.startswith("past"))
        return run(session, inputs)

    monkeypatch.setattr(_Session, "in_place", lambda *_: None)
    with scheduling(exported["genai"], max_streams=4) as (scheduler, generation):
        assert generation.abilities == Abilities(64, True, VOCABULARY)
        monkeypatch.setattr(_Session, "run", record)
        check_a_crowd(scheduler, exported["genai"])
    assert spare == {0}


def start_together(scheduler, streams):
    """The first waits at its first token until all have been submitted."""
    submitted = threading.Event()
    streams[0].on_token = submitted.wait
    for stream in streams:
        scheduler.submit(stream)
    submitted.set()


@pytest.mark.parametrize("kind", ["genai", "optimum"])
def test_streams_share_the_steps_of_their_replay(exported, monkeypatch, kind):
    streams, rows, run = [Collected(prompt_of(n), 40) for n in (1, 5, 70)], [], Steps.run

    def lose_the_thirtieth(steps, slots, *others):
        rows.append(len(slots))
        if len(rows) == 30:
            raise UnavailableError("Its worker is gone.")
        return run(steps, slots, *others)

    with scheduling(exported[kind]) as (scheduler, _):
        monkeypatch.setattr(Steps, "run", lose_the_thirtieth)
        start_together(scheduler, streams)
        assert [each.result() for each in streams] == [greedy(exported[kind], x.prompt, 40) for x in streams]
    assert rows[29] == 3
    assert set(rows[40:50]) == {3}


@pytest.mark.parametrize("error", [BackendError("It failed."), UnavailableError("Its worker is gone.")])
def test_a_stream_whose_step_always_fails_takes_no_other_with_it(exported, monkeypatch, error):
    culprit, *others = streams = [Collected(prompt_of(n), 20) for n in (50, 1, 9)]
    run = Steps.run

    def fail_at_sixty(steps, slots, *others):
        if 60 in steps.lengths[slots]:
            raise error
        return run(steps, slots, *others)

    with scheduling(exported["genai"]) as (scheduler, _):
        monkeypatch.setattr(Steps, "run", fail_at_sixty)
        start_together(scheduler, streams)
        assert [each.result() for each in others] == [greedy(exported["genai"], x.prompt, 20) for x in others]
        assert culprit.ended.wait(60)
    assert (culprit.error, culprit.got) == (error, greedy(exported["genai"], culprit.prompt, 11))


def test_another_backend(tmp_path):
    folder = decoders.export(tmp_path, "optimum", blocks=2)
    with scheduling(folder, backends="reference", stages=2) as (scheduler, _):
        check_a_crowd(scheduler, folder, count=4, longest=20)


def test_dynamic_quantization_sees_each_prompt_whole_and_alone(tmp_path):
    folder = decoders.export(tmp_path, "optimum", blocks=2, dynamic_quantization=True)
    with scheduling(folder, stages=2) as (scheduler, generation):
        assert generation.abilities == Abilities(256, False, VOCABULARY)
        check_a_crowd(scheduler, folder, count=4)


@pytest.mark.parametrize(("axis", "abilities"), [(0, (64, False)), (1, (1, True))])
def test_an_export_for_one_row_or_one_token(tmp_path, axis, abilities):
    folder, judged = (decoders.export(tmp_path / name, "optimum", blocks=2) for name in ("fixed", "free"))
    model = onnx.load(folder / "model.onnx")
    for value in model.graph.input:
        if axis == 0 or value.name.endswith("_ids"):
            value.type.tensor_type.shape.dim[axis].dim_value = 1
    onnx.save(model, folder / "model.onnx")
    with scheduling(folder) as (scheduler, generation):
        assert generation.abilities == Abilities(*abilities, VOCABULARY)
        check_a_crowd(scheduler, judged, count=4, longest=20)


def test_a_merged_branch_may_have_its_own_names_for_outputs(tmp_path):
    folder = decoders.export(tmp_path, "merged", blocks=2)
    model = onnx.load(folder / "model.onnx")
    for branch in (attribute.g for attribute in model.graph.node[0].attribute):
        outputs = {value.name for value in branch.output}
        for names in (side for node in branch.node for side in (node.input, node.output)):
            names[:] = [f"inner/{name}" if name in outputs else name for name in names]
        for value in branch.output:
            value.name = f"inner/{value.name}"
    onnx.save(model, folder / "model.onnx")
    with scheduling(folder, stages=2, optimize=False) as (scheduler, _):
        check_alone(scheduler, folder)
