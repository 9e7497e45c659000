"""Tiny language models in three stages, through OpenAI's client and Triton's, against a plain loop."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.grpc as triton

import dinfer
from dinfer.ir.graph.decoder import PIECE
from dinfer.testing import RemoteFaults
from tests.support.browser import browser, page  # noqa: F401
from tests.support.processes import wait_until
from tests.support.texts import (
    OLD_ROUTE,
    Judge,
    add_decoder,
    at_once,
    official_client,
    open_stream,
    streams_of,
    text_of,
)

pytestmark = OLD_ROUTE

KINDS = ("genai", "optimum")
CONTEXT, MAX_STREAMS = 3 * PIECE, 5
OPTIONS = {"stages": 3, "max_streams": MAX_STREAMS}
PROMPT = "There is a stone in the sea."
QUESTION = [{"role": "system", "content": "Be short."}, {"role": "user", "content": "Où est la mer ?"}]
AS_PROMPT = (
    "<|im_start|>system\nBe short.<|im_end|>\n<|im_start|>user\nOù est la mer ?<|im_end|>\n"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def judges(shared):
    return {k: Judge(add_decoder(shared.folder, k, k, options=OPTIONS, context=CONTEXT)) for k in KINDS}


@pytest.fixture(scope="module")
def server(shared, judges):
    return shared.load()


@pytest.fixture(scope="module")
def client(server):
    with official_client(server.http_address) as opened:
        yield opened


@pytest.fixture(scope="module")
def watcher(server):
    with dinfer.Client(server.address) as opened:
        yield opened


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_is_the_plain_loops_alone_and_among_more_streams_than_fit(client, watcher, judges, kind):
    (stages,) = (each["stages"] for each in watcher.status()["models"] if each["name"] == kind)
    assert len({worker for stage in stages for worker in stage["workers"]}) == 3
    assert text_of(open_stream(client, kind, PROMPT, 40)) == judges[kind].text(PROMPT, 40)

    # The longest prompts take several pieces, and the streams end at different times.
    orders = [((f"{n} {PROMPT} " * PIECE)[: 3 + n * PIECE // 5], 10 + 7 * (n % 4)) for n in range(12)]
    assert len(judges[kind].encode(orders[-1][0])) > PIECE
    texts = at_once(client, [{"model": kind, "prompt": prompt, "count": count} for prompt, count in orders])
    assert texts == [judges[kind].text(*order) for order in orders]


def test_streams_beyond_the_most_wait_for_their_turn(server, client, watcher, judges):
    requests = [{"model": "genai", "prompt": f"{n} {PROMPT}", "count": 5} for n in range(MAX_STREAMS + 2)]
    with ThreadPoolExecutor() as pool, RemoteFaults(server.address) as faults:
        faults.add("execute", hang=True)
        texts = pool.submit(at_once, client, requests)
        wait_until(lambda: streams_of(watcher, "genai")["waiting"] == 2)
        assert streams_of(watcher, "genai")["running"] == MAX_STREAMS
    assert texts.result() == [judges["genai"].text(each["prompt"], 5) for each in requests]


class TestOpenAisClient:
    def test_the_models_are_listed(self, client):
        assert {model.id for model in client.models.list()} == set(KINDS)
        assert client.models.retrieve("genai").id == "genai"

    def test_a_completion(self, client, judges):
        answer = client.completions.create(model="genai", prompt=PROMPT, max_tokens=20, temperature=0)
        (choice,), prompt_tokens = answer.choices, len(judges["genai"].encode(PROMPT))
        assert (choice.text, choice.finish_reason) == (judges["genai"].text(PROMPT, 20), "length")
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (prompt_tokens, prompt_tokens + 20)

    def test_a_chat_whole_and_streamed(self, client, judges):
        request = {"model": "optimum", "messages": QUESTION, "max_tokens": 30, "temperature": 0}
        whole = client.chat.completions.create(**request)
        assert whole.choices[0].message.content == judges["optimum"].text(AS_PROMPT, 30)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            parts = [event.delta for event in stream if event.type == "content.delta"]
            gathered = stream.current_completion_snapshot
        assert len(parts) > 10
        assert "".join(parts) == whole.choices[0].message.content
        assert (gathered.choices[0].message.role, gathered.choices[0].finish_reason) == (
            "assistant",
            "length",
        )
        assert gathered.usage == whole.usage

    def test_a_stop_string_ends_the_text_before_it(self, client, judges):
        text = judges["genai"].text(PROMPT, 60)
        stop = text[20:23]
        chunks = list(open_stream(client, "genai", PROMPT, 60, stop=[stop]))
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == (text.partition(stop)[0], "stop")

    def test_a_seed_repeats_a_sampled_text(self, client):
        request = {"model": "genai", "prompt": PROMPT, "count": 30, "temperature": 1, "top_p": 0.9}
        first, other, again = at_once(client, [request | {"seed": seed} for seed in (1, 2, 1)])
        assert first == again != other

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("change", "error", "words"),
        [
            ({"model": "absent"}, openai.NotFoundError, "absent"),
            ({"presence_penalty": 1}, openai.BadRequestError, "presence_penalty"),
            ({"prompt": [7] * (CONTEXT + 9)}, openai.BadRequestError, f"{CONTEXT + 9}.*{CONTEXT}"),
        ],
    )
    def test_a_refusal_is_its_own_kind_of_error(self, client, stream, change, error, words):
        with pytest.raises(error, match=words):
            client.completions.create(**{"model": "genai", "prompt": PROMPT, "stream": stream} | change)


@contextlib.contextmanager
def triton_stream(server, count):
    """Gives the answers, as they come. Leaving cancels what is left of them."""
    text = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([PROMPT], object))
    answers = queue.Queue()
    with triton.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("genai", [text], parameters={"max_tokens": count, "temperature": 0})
        yield iter(lambda: answers.get(timeout=60), None)
        client.stop_stream(cancel_requests=True)


def test_tritons_client_reads_a_stream(server, judges):
    parts = []
    with triton_stream(server, 30) as answers:
        for answer in answers:
            parts.append(answer.as_numpy("text_output")[0].decode())
            if (reason := answer.as_numpy("finish_reason")) is not None:
                break
    assert len(parts) > 10
    assert ("".join(parts), reason[0]) == (judges["genai"].text(PROMPT, 30), b"length")


@pytest.mark.parametrize("protocol", ["openai", "triton"])
def test_a_client_that_leaves_frees_its_cache(server, client, watcher, protocol):
    before, count = streams_of(watcher, "genai")["generated_tokens"], 2 * PIECE
    with RemoteFaults(server.address) as faults:
        faults.add("execute", delay=0.02)
        opening = (
            open_stream(client, "genai", PROMPT, count)
            if protocol == "openai"
            else triton_stream(server, count)
        )
        with opening as answers:
            next(answers)
            assert streams_of(watcher, "genai")["cached_bytes"] > 0
        wait_until(lambda: not streams_of(watcher, "genai")["running"])
    after = streams_of(watcher, "genai")
    assert after["cached_bytes"] == 0
    assert after["generated_tokens"] - before < count / 2


def test_a_stream_ends_on_the_version_that_it_began_on(shared, server, client):
    sizes, count = {"blocks": 1, "context": 1024}, 900
    old = Judge(add_decoder(shared.folder, "changing", **sizes))
    shared.load()
    with (
        ThreadPoolExecutor() as pool,
        triton.InferenceServerClient(server.address) as control,
        RemoteFaults(server.address) as faults,
    ):
        faults.add("execute", delay=0.015)
        text = pool.submit(text_of, open_stream(client, "changing", PROMPT, count))
        new = Judge(add_decoder(shared.folder, "changing", version=2, seed=1, **sizes))
        loading = pool.submit(control.load_model, "changing")
        wait_until(lambda: control.is_model_ready("changing", "2"))
        assert (
            text_of(open_stream(client, "changing", PROMPT, 8)) == new.text(PROMPT, 8) != old.text(PROMPT, 8)
        )
        assert not text.done()
        faults.reset()
        assert text.result() == old.text(PROMPT, count)
        loading.result()


def test_the_status_page_shows_the_streams(server, client, watcher, page):  # noqa: F811
    """It comes last, since the browser's event loop stays until the module's end."""
    from playwright.sync_api import expect

    text_of(open_stream(client, "genai", PROMPT, 5))
    generated = streams_of(watcher, "genai")["generated_tokens"]
    page.goto(f"http://{server.http_address}/")
    line = page.locator("#models p", has_text=f" {generated:,} tokens generated").first
    expect(line).to_contain_text(f"0 of {MAX_STREAMS} streams running, 0 waiting", timeout=30_000)
    expect(line).not_to_contain_text("–")
