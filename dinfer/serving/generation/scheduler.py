"""Takes streams through a decoder token by token, in groups that each share their steps.

There is a group for each of the plan's workers, so different groups are in different stages at once.
"""

import logging
import random
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dinfer.errors import BackendError, Error, UnavailableError, as_error, from_code
from dinfer.ir.graph.decoder import Decoder
from dinfer.serving.generation.steps import Abilities, Steps

logger = logging.getLogger(__name__)

# A stream fails once so many of its own steps have, with no new token between them.
_MOST_LOSSES = 4
_MOST_FAILURES = 2
# A dead worker's neighbours may notice before the gateway does, and a replay at once would lose it again.
_LOSS_PAUSE_SECONDS = 0.1


class Sampling(NamedTuple):
    temperature: float = 0.0
    """With 0, the likeliest token is taken."""
    top_p: float = 1.0
    seed: int | None = None


class Stream(ABC):
    """One text that is being generated. The scheduler's threads call its methods, which must not wait."""

    def __init__(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> None:
        """There is at least one of each kind of token, and together they fit the context."""
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.most, self.sampling = len(prompt) + max_tokens, sampling
        self.random = random.Random(sampling.seed)
        self.draw = self.random.random()
        """For the next token. It stays until that has been chosen, so a replay changes nothing."""
        self.losses = self.failures = 0
        """Since its last token: the steps that have lost their worker, and those that have failed."""

    @property
    def is_suspect(self) -> bool:
        """It then runs alone, so that it takes no other with it again. One death is seldom its fault."""
        return self.failures > 0 or self.losses > 1

    @abstractmethod
    def is_cancelled(self) -> bool: ...

    @abstractmethod
    def take(self, token: int) -> bool:
        """Gives whether more are wanted."""

    @abstractmethod
    def end(self, error: Error | None) -> None:
        """Once, however it has ended."""


class Scheduler:
    def __init__(self, open_steps: Callable[[], Steps], decoder: Decoder, abilities: Abilities) -> None:
        self._open_steps, self._decoder, self._abilities = open_steps, decoder, abilities
        self._lock = threading.Lock()
        self._waiting: deque[Stream] = deque()
        self._groups: list[_Group] = []
        self._width = 1

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return sum(group.size for group in list(self._groups))

    @property
    def cached_tokens(self) -> int:
        return sum(int(group.steps.lengths.sum()) for group in list(self._groups))

    def submit(self, stream: Stream) -> None:
        """It waits if the cache has its most streams."""
        with self._lock:
            self._waiting.append(stream)
        self._admit()

    def reroute(self, workers: int) -> None:
        """The groups that there are take no more streams, or a worker that is to go would never drain."""
        with self._lock:
            self._width = max(workers, 1)
            for group in self._groups:
                group.is_open = False

    def _admit(self) -> None:
        with self._lock:
            gone = [stream for stream in self._waiting if stream.is_cancelled()]
            for stream in gone:
                self._waiting.remove(stream)
            while self._waiting and self.running < self._decoder.max_streams:
                if len(open_groups := [group for group in self._groups if group.is_open]) < self._width:
                    group = _Group(self._open_steps, self._abilities)
                    self._groups.append(group)
                    # A process aborts if its interpreter ends while a daemon thread is inside the core.
                    threading.Thread(
                        target=self._serve, args=(group,), name="dinfer-streams", daemon=False
                    ).start()
                else:
                    group = min(open_groups, key=lambda each: each.size)
                group.arrivals.append(self._waiting.popleft())
        for stream in gone:
            stream.end(_cancelled())

    def _serve(self, group: "_Group") -> None:
        while True:
            with self._lock:
                group.seat_arrivals()
                if not group.size:
                    self._groups.remove(group)
                    break
            group.advance()
            if self._waiting:
                self._admit()
        group.steps.close()


class _Group:
    """One thread advances it."""

    def __init__(self, open_steps: Callable[[], Steps], abilities: Abilities) -> None:
        self._open_steps, self._abilities = open_steps, abilities
        self.steps = open_steps()
        self.is_open = True
        self.arrivals: list[Stream] = []
        self._streams: dict[int, Stream] = {}
        """By slot."""
        self._reading: deque[int] = deque()
        """The slots whose prompts are not yet in the cache, in the order of their turns."""
        self._rows: list[int] = []
        """The others, in the order in which workers have their caches."""

    @property
    def size(self) -> int:
        return len(self._streams) + len(self.arrivals)

    def seat_arrivals(self) -> None:
        free = (slot for slot in range(len(self.steps.lengths)) if slot not in self._streams)
        for stream, slot in zip(self.arrivals, free, strict=False):
            self._streams[slot] = stream
            self._reading.append(slot)
        self.arrivals = []

    def advance(self) -> None:
        """One piece of one prompt, and then one token of every stream that is past its prompt."""
        for slot in [slot for slot, stream in self._streams.items() if stream.is_cancelled()]:
            self._end(slot, _cancelled())
        if self._reading:
            self._reading.rotate(-1)
            slot = self._reading[-1]
            self._step([slot], self._piece(slot))
            if slot in self._reading and not self._unread(slot):
                self._reading.remove(slot)
                self._rows.append(slot)
        joined = [slot for slot in self._rows if self._abilities.joins and not self._streams[slot].is_suspect]
        for slots in [joined, *([slot] for slot in self._rows if slot not in joined)]:
            if slots and slots[0] in self._rows:
                self._step(slots, 1)

    def _piece(self, slot: int) -> int:
        """It leaves no single token, for which engines have kernels that round in another way."""
        unread, most = self._unread(slot), self._abilities.piece
        return most - 1 if unread == most + 1 and most > 2 else min(unread, most)

    def _unread(self, slot: int) -> int:
        return self._streams[slot].prompt_length - int(self.steps.lengths[slot])

    def _step(self, slots: list[int], count: int) -> None:
        streams, starts = [self._streams[slot] for slot in slots], self.steps.lengths[slots].tolist()
        tokens = [stream.tokens[start : start + count] for stream, start in zip(streams, starts, strict=True)]
        try:
            chosen = self.steps.run(slots, tokens, [(*each.sampling[:2], each.draw) for each in streams])
        except Exception as error:
            self._start_again(slots, as_error(error))
            return
        for slot, stream, start, token in zip(slots, streams, starts, chosen.tolist(), strict=True):
            if start + count == len(stream.tokens):  # or the next token is known already
                self._give(slot, stream, token)

    def _give(self, slot: int, stream: Stream, token: int) -> None:
        stream.tokens.append(token)
        stream.draw, stream.losses, stream.failures = stream.random.random(), 0, 0
        failure = BackendError("The model gave logits that are not numbers.") if token < 0 else None
        try:
            if not failure and stream.take(token) and len(stream.tokens) < stream.most:
                return
        except Exception as error:
            self._end(slot, as_error(error))
        else:
            self._end(slot, failure)

    def _start_again(self, failed: list[int], error: Error) -> None:
        """The tokens so far are replayed by the kinds of step that made them, so they round as before."""
        self.steps.close()
        self.steps = self._open_steps()
        self._reading, self._rows = deque(self._streams), []
        for slot in failed:
            stream = self._streams[slot]
            if isinstance(error, UnavailableError):
                stream.losses += 1
            else:
                stream.failures += 1
            if stream.losses >= _MOST_LOSSES or stream.failures >= _MOST_FAILURES:
                self._end(slot, error)
        if self._streams:
            logger.warning("Replaying %d streams, whose cache is lost: %s", len(self._streams), error)
            if isinstance(error, UnavailableError):
                time.sleep(_LOSS_PAUSE_SECONDS)

    def _end(self, slot: int, error: Error | None) -> None:
        if slot in self._rows:  # the last takes its row, so that workers move only one cache
            self._rows[self._rows.index(slot)] = self._rows[-1]
            self._rows.pop()
        else:
            self._reading.remove(slot)
        self.steps.lengths[slot] = 0
        try:
            self._streams.pop(slot).end(error)
        except Exception:
            logger.exception("A stream could not be ended")


def _cancelled() -> Error:
    return from_code("CANCELLED", "The request was cancelled, or its deadline has passed.")
