"""A stream's tokens as text, up to an end token or a stop string."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from dinfer.errors import Error
from dinfer.serving.generation.scheduler import Stream
from dinfer.serving.generation.settings import Settings

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language


class Ending(NamedTuple):
    reason: str
    """As OpenAI names it: stop or length."""
    prompt_tokens: int
    generated_tokens: int


class TextStream(Stream):
    def __init__(self, language: "Language", prompt: Sequence[int], settings: Settings) -> None:
        room = language.max_context - len(prompt)
        super().__init__(prompt, min(settings.max_tokens or room, room), settings.sampling)
        self._decoding, self._stops = language.decoding(prompt), settings.stop
        self._end_tokens = frozenset() if settings.ignore_eos else language.end_tokens
        self._held = ""
        """It may be the beginning of a stop string."""
        self._reason = "length"
        self._is_cut = False

    @abstractmethod
    def write(self, text: str) -> None:
        """Once for each token, with what is now certain. That may be nothing."""

    @abstractmethod
    def finish(self, text: str, ending: Ending) -> None:
        """With the last of the text."""

    @abstractmethod
    def fail(self, error: Error) -> None: ...

    def take(self, token: int) -> bool:
        if token in self._end_tokens:
            self._reason = "stop"
            self.write("")
            return False
        text = self._decoding.step(token)
        self.write(self._before_stops(text) if self._stops else text)
        return not self._is_cut

    def end(self, error: Error | None) -> None:
        if error is not None:
            self.fail(error)
            return
        text = "" if self._is_cut else self._before_stops(self._decoding.rest()) + self._held
        reason = "stop" if self._is_cut else self._reason
        self.finish(text, Ending(reason, self.prompt_length, len(self.tokens) - self.prompt_length))

    def _before_stops(self, new: str) -> str:
        text = self._held + new
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held, self._is_cut = "", True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]
