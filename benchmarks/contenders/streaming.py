"""Times greedy text as it arrives, from `dinfer serve --generate` and from onnxruntime-genai."""

import contextlib
import http.client
import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from contenders import dinfer_serve
from contenders.environments import environment
from contenders.language_model import LanguageModel, Prompt
from contenders.processes import Program, running
from dinfer.machine import available_cores

_NAME, _CALL_SECONDS = "model", 120


class Answer(NamedTuple):
    text: str
    tokens: int
    start: float
    arrivals: list[float]
    """Of its chunks. Tokens share one only to complete a character."""

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.start

    @property
    def rate(self) -> float:
        """Tokens a second, after the first."""
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


Generate = Callable[[Prompt, int], Answer]


@contextlib.contextmanager
def dinfer(
    model: LanguageModel, *flags: object, variables: Mapping[str, str] | None = None
) -> Iterator[Generate]:
    flags = ("--generate", "--name", _NAME, "--http-port", 0, *flags)
    with dinfer_serve.started(model.folder, *flags, variables=variables) as (program, ready):
        program.check_on_loopback()
        yield partial(_complete, program, ready["http_address"])


def _complete(program: Program, address: str, prompt: Prompt, count: int) -> Answer:
    """By a bare client, since it shares the cores with the server."""
    request = {"model": _NAME, "prompt": prompt.text, "max_tokens": count, "temperature": 0}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=_CALL_SECONDS)) as connection:
        start = time.perf_counter()
        connection.request(
            "POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"}
        )
        lines = [(line, time.perf_counter()) for line in connection.getresponse()]
    events = [(json.loads(line[6:]), moment) for line, moment in lines if line.startswith(b"data: {")]
    usage = events[-1][0].get("usage") if events else None
    if not usage or usage["prompt_tokens"] != len(prompt.tokens):
        program.fail(f"ended its answer to a prompt of {len(prompt.tokens)} tokens with {lines[-4:]}")
    chunks = [(text, moment) for event, moment in events[:-1] if (text := event["choices"][0]["text"])]
    texts, arrivals = zip(*chunks, strict=True)
    return Answer("".join(texts), usage["completion_tokens"], start, list(arrivals))


@contextlib.contextmanager
def genai(model: LanguageModel) -> Iterator[Generate]:
    """It times itself, with no server, tokenizer or client."""

    def generate(prompt: Prompt, count: int) -> Answer:
        program.write_line(json.dumps([prompt.tokens, count]))
        tokens, arrivals = json.loads(program.read_line())
        return Answer(model.text_of(tokens), len(tokens), 0.0, arrivals)

    python = environment("genai", target="genai") / "bin" / "python"
    with running([python, "-m", "contenders.genai_loop", model.folder, available_cores()]) as program:
        yield generate
