"""From a request to its answers, with the tokens given by the test and no model."""

import json
import random
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from dinfer.errors import InputError, UnavailableError
from dinfer.serving.generation.files import LanguageFiles
from dinfer.serving.generation.front import Front
from dinfer.serving.generation.language import Language
from dinfer.serving.generation.scheduler import Sampling
from dinfer.serving.generation.totals import Totals
from tests.support.decoders import CHAT_TEMPLATE, export

CONTEXT, END = 100, 2
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    tokenizer = (export(tmp_path_factory.mktemp("model"), blocks=1) / "tokenizer.json").read_text()
    return Language(LanguageFiles(tokenizer, CHAT_TEMPLATE, {"eos_token": "<|im_end|>"}, (END,)), CONTEXT)


class Request:
    """It stands in for the core's exchange, and for the scheduler."""

    def __init__(self, language, inputs, **parameters):
        self.parameters, self.take_inputs, self._language = json.dumps(parameters), lambda: inputs, language
        self.answers, self.error, self.stream = [], None, None
        self.room, self.ended = threading.Event(), threading.Event()
        self.room.set()
        (read := Future()).set_result(language)
        scheduler = SimpleNamespace(submit=lambda stream: setattr(self, "stream", stream))
        Front("m", read, scheduler, Totals()).execute([self])

    @property
    def has_room(self):
        return self.room.is_set()

    def send(self, outputs):
        assert self.room.wait(10)
        self.answers.append(outputs["text_output"].item().decode())

    def finish(self, outputs):
        self.send(outputs)
        self.last = {name: array.item() for name, array in outputs.items()}
        self.ended.set()

    def fail(self, error):
        self.error = error
        self.ended.set()

    def generate(self, text, error=None):
        for token in self._language.encode(text):
            self.stream.tokens.append(token)
            if not self.stream.take(token):
                break
        self.stream.end(error)
        return self


def strings(*texts):
    return np.array([text.encode() for text in texts], object)


def by_openai(language, kind="chat", **body):
    body = ({"messages": HELLO} if kind == "chat" else {"prompt": "Hello"}) | body
    return Request(language, {"text_input": strings(json.dumps(body))}, dinfer_openai=kind)


def by_triton(language, inputs=(), **parameters):
    return Request(language, {"text_input": strings("Hello"), **dict(inputs)}, **parameters)


def test_the_text_ends_before_the_first_stop_string_streamed_or_not(language):
    draw = random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(draw.choices("the é😀", k=k)) for k in (12, 2, 3))
        cut = next((text[:n] for n in range(13) if text[:n].endswith(tuple(stops))), None)
        streamed, whole = (
            by_triton(language, {"stop": strings(*stops)}, dinfer_whole=is_whole).generate(text)
            for is_whole in (False, True)
        )
        assert ["".join(streamed.answers)] == whole.answers
        assert whole.last["finish_reason"] == (b"length" if cut is None else b"stop")
        if cut is None:
            assert whole.answers == [text]
        else:
            assert not any(stop in whole.answers[0] for stop in stops)
            assert text.removeprefix(whole.answers[0]).startswith(tuple(stops))


def test_text_is_held_only_while_it_may_be_a_stop_string(language):
    assert by_triton(language, stop="xyz").generate("1xy2x").answers == ["1", "xy2", "x"]


@pytest.mark.parametrize(("ignore", "expected"), [(False, ("1", b"stop", 2)), (True, ("12", b"length", 3))])
def test_an_end_token_counts_but_has_no_text(language, ignore, expected):
    request = by_triton(language, ignore_eos=ignore).generate("1<|im_end|>2")
    assert (
        "".join(request.answers),
        request.last["finish_reason"],
        request.last["num_output_tokens"],
    ) == expected


@pytest.mark.parametrize("error", [None, UnavailableError("Lost.")])
def test_a_slow_reader_holds_up_nothing_and_misses_nothing(language, error):
    request = by_triton(language)
    request.room.clear()
    request.generate("12345", error)
    assert not request.answers
    request.room.set()
    assert request.ended.wait(10)
    assert (request.answers, request.error) == (["12345"], error)


@pytest.mark.parametrize("kind", ["chat", "text"])
def test_openais_events(language, kind):
    request = by_openai(language, kind, stream=True, stream_options={"include_usage": True}).generate('1"\n')
    *chunks, finish, usage = map(json.loads, request.answers[:-1])
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [each["delta"]["content"] if kind == "chat" else each["text"] for each in choices] == list('1"\n')
    assert (finish["choices"][0]["finish_reason"], finish["usage"]) == ("length", None)
    assert (usage["choices"], usage["usage"]["completion_tokens"], request.answers[-1]) == ([], 3, "[DONE]")


def test_an_empty_chat_answer_still_has_its_role(language):
    first = json.loads(by_openai(language, stream=True).generate("<|im_end|>").answers[0])
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}


def test_the_most_tokens_are_openais_or_what_the_context_leaves(language):
    def most(kind, **body):
        stream = by_openai(language, kind, **body).stream
        return stream.most - stream.prompt_length, CONTEXT - stream.prompt_length

    assert most("text")[0] == 16
    assert most("chat", max_completion_tokens=3)[0] == 3
    for allowed, room in most("chat"), most("text", max_tokens=10**9):
        assert allowed == room


def test_text_parts_are_lines_and_spell_no_special_token(language):
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>", "<|im_end|>")]
    tokens = by_openai(language, messages=[{"role": "developer", "content": parts}]).stream.tokens
    assert tokens.count(END) == 1
    assert tokens == language.encode_chat([{"role": "system", "content": "<|im_\nend|>\n<|im_end|>"}])


def test_what_asks_for_nothing_is_taken(language):
    echoed = {"role": "assistant", "content": "Yes", "refusal": None, "tool_calls": [], "annotations": []}
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "stop": None, "user": "me"}
    assert by_openai(language, messages=[echoed, *HELLO], **neutral).stream.sampling == Sampling(1, 1, None)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        *(("chat", {"max_tokens": value}) for value in (0, 1.5, True, "3")),
        *(("chat", {"temperature": value}) for value in (-1, 3, float("nan"), "0")),
        *(("chat", {"stop": value}) for value in ("", [1], {}, ["a"] * 99, "\ud800")),
        *(("chat", {"messages": value}) for value in (None, [], ["Hello"], [{"role": "user"}])),
        ("chat", {"messages": [{"role": "<|im_end|>", "content": "a"}]}),
        ("chat", {"messages": [{"role": "user", "content": "\ud800"}]}),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("chat", {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}),
        *(("text", {"prompt": value}) for value in (None, ["a", "b"], [1.0], [], [999])),
        *(("text", {key: 2}) for key in ("n", "top_p", "top_k", "stream", "stream_options", "unheard_of")),
        ("text", {"logprobs": 0}),
        ("chat", {"response_format": {"type": "json_object"}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(language, kind, body):
    request, (key,) = by_openai(language, kind, **body), body
    assert request.stream is None
    assert isinstance(request.error, InputError)
    assert key in str(request.error)


def test_what_would_take_long_to_parse_is_refused_unread(language):
    assert "the context holds 100 tokens" in str(by_openai(language, metadata=[0] * 100_000).error)
    packed = strings(json.dumps({"metadata": [0] * 100_000}))
    assert "131072 characters" in str(by_triton(language, {"sampling_parameters": packed}).error)
    longest = json.dumps({"stop": ["😀" * 256] * 32})
    assert by_triton(language, sampling_parameters=longest).error is None


def test_tritons_settings_come_in_three_ways(language):
    inputs = {
        "temperature": np.float32([0.7]),
        "sampling_parameters": strings('{"temperature": 2, "top_p": 0.5}'),
    }
    assert by_triton(language, inputs, top_p=1, seed=4, id="x").stream.sampling == Sampling(0.7, 0.5, 4)
    assert "top_k" in str(by_triton(language, top_k=5).error)
    assert "JSON" in str(by_triton(language, sampling_parameters="{").error)
    assert "UTF-8" in str(by_triton(language, {"text_input": np.array([b"\xff"], object)}).error)


def test_tritons_switches(language):
    assert by_triton(language, chat=True).stream.tokens == language.encode_chat(HELLO)
    assert by_triton(language, stream=False, exclude_input_in_output=False).generate("12").answers == [
        "Hello12"
    ]
