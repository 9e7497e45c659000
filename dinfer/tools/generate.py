"""One text from a language model, in this process or from a server, piece by piece."""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from dinfer.errors import Error, UsageError
from dinfer.serving.generation import triton
from dinfer.serving.generation.scheduler import Scheduler
from dinfer.serving.generation.settings import Settings, read_settings
from dinfer.serving.generation.steps import Steps
from dinfer.serving.generation.text import Ending, TextStream

if TYPE_CHECKING:
    from dinfer.client import Client
    from dinfer.runtime.load_settings import LoadSettings
    from dinfer.serving.generation.language import Language

Pieces = Generator[str | Ending, None, None]
"""The ending comes last. Closing it cancels the rest."""
Writer = Callable[[str, Mapping[str, Any]], Pieces]
"""It takes a prompt, and settings by the names that a request has for them."""

_METADATA_SECONDS = 10.0


@contextlib.contextmanager
def local_writer(source: str, settings: "LoadSettings", plan: Any, raw: bool) -> Iterator[Writer]:
    from dinfer.serving.generation.local import open_decoder

    with open_decoder(source, settings, plan) as (executor, routed, generation):
        from dinfer.serving.generation.language import Language

        decoder, files = generation.decoder, generation.files
        language = Language(files, decoder.max_context, generation.abilities.vocabulary)
        scheduler = Scheduler(partial(Steps, executor, routed, decoder), decoder, generation.abilities)

        def write(prompt: str, fields: Mapping[str, Any]) -> Pieces:
            if files.chat_template and not raw:
                tokens = language.encode_chat([{"role": "user", "content": prompt}])
            else:
                tokens = language.encode(prompt)
            scheduler.submit(stream := _Queued(language, tokens, read_settings(fields)))
            return stream.pieces()

        yield write


def served_writer(client: "Client", name: str, version: int | None, raw: bool) -> Writer:
    metadata = client.metadata(name, version=version, timeout=_METADATA_SECONDS)
    if triton.OUTPUT_TOKENS not in (each["name"] for each in metadata["outputs"]):
        raise UsageError(
            f"{name!r} does not generate text; a language model does if it is served with --generate."
        )
    is_chat = not raw and triton.CHAT in (each["name"] for each in metadata["inputs"])

    def write(prompt: str, fields: Mapping[str, Any]) -> Pieces:
        inputs = {
            triton.TEXT_INPUT: [prompt],
            triton.SETTINGS: [json.dumps({**fields, triton.CHAT: is_chat})],
        }
        for answer in client.stream(name, inputs, version=version):
            yield answer[triton.TEXT_OUTPUT].item().decode()
            if triton.FINISH_REASON in answer:
                counts = (answer[each].item() for each in (triton.INPUT_TOKENS, triton.OUTPUT_TOKENS))
                yield Ending(answer[triton.FINISH_REASON].item().decode(), *counts)

    return write


class _Queued(TextStream):
    def __init__(self, language: "Language", prompt: list[int], settings: Settings) -> None:
        super().__init__(language, prompt, settings)
        self._pieces: queue.SimpleQueue[str | Ending | Error] = queue.SimpleQueue()
        self._unwanted, self._ended = threading.Event(), threading.Event()

    def pieces(self) -> Pieces:
        try:
            while isinstance(piece := self._pieces.get(), str):
                yield piece
            if isinstance(piece, Error):
                raise piece
            yield piece
        finally:  # the model must not be closed under a step
            self._unwanted.set()
            self._ended.wait()

    def is_cancelled(self) -> bool:
        return self._unwanted.is_set()

    def write(self, text: str) -> None:
        self._pieces.put(text)

    def finish(self, text: str, ending: Ending) -> None:
        self._pieces.put(text)
        self._pieces.put(ending)
        self._ended.set()

    def fail(self, error: Error) -> None:
        self._pieces.put(error)
        self._ended.set()
