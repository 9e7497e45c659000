"""Runs the steps of a decoder's plan, and finds which kinds of step it answers rightly."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dinfer import _core
from dinfer.errors import BackendError, InputError, ModelError
from dinfer.ir.graph import Array
from dinfer.ir.graph.decoder import PIECE, Decoder
from dinfer.runtime.decoding import steps

# Rounding moves logits by a few hundredths of their spread where activations are quantized. A wrong mask or
# position moves them by far more.
_ROUNDING = 0.1
_GREEDY = (0.0, 1.0, 0.0)


class Abilities(NamedTuple):
    piece: int
    """The most tokens of one stream in a step."""
    joins: bool
    """Whether streams of different lengths may share a step."""
    vocabulary: int
    """The tokens that it knows. Its tokenizer may have more, or fewer."""


class Steps:
    """The steps of one group of streams, which are one sequence of the plan. Closing it frees their cache."""

    def __init__(self, executor: _core.Executor, routed: _core.Plan, decoder: Decoder) -> None:
        self._executor, self._routed, self._name = executor, routed, secrets.token_hex(8)
        self.lengths = np.zeros(decoder.max_streams, np.int64)
        """The tokens that each slot has in the cache. Set one to 0, and the next step frees it."""

    def run(
        self,
        slots: Sequence[int],
        tokens: Sequence[Sequence[int]],
        sampling: Sequence[tuple[float, float, float]],
        output: str = steps.NEXT,
    ) -> Array:
        """After an error the whole cache is lost."""
        inputs = {
            steps.TOKENS: np.array(tokens, np.int64),
            steps.SLOTS: np.array(slots, np.int64),
            steps.LENGTHS: self.lengths.copy(),
            steps.SAMPLING: np.array(sampling, np.float64),
        }
        result = self._executor.run(self._routed, inputs, (output,), self._name)[output]
        self.lengths[slots] += len(tokens[0])
        return result

    def close(self) -> None:
        self._executor.end_sequence(self._routed, self._name)


def find_abilities(executor: _core.Executor, routed: _core.Plan, decoder: Decoder) -> Abilities:
    """It compares each kind of step with single tokens, since an export may have been traced with one."""

    def logits_after(*script: tuple[list[int], list[list[int]]]) -> Array:
        with contextlib.closing(Steps(executor, routed, decoder)) as own:
            runs = [
                own.run(slots, tokens, [_GREEDY] * len(slots), decoder.logits) for slots, tokens in script
            ]
        return np.asarray(runs[-1][0, -1], np.float64)

    def agrees(*script: tuple[list[int], list[list[int]]]) -> bool:
        try:
            return bool((logits_after(*script) - expected).std() <= _ROUNDING * expected.std())
        except (BackendError, InputError):
            return False

    def singly(slot: int, tokens: Sequence[int]) -> list[tuple[list[int], list[list[int]]]]:
        return [([slot], [[token]]) for token in tokens]

    tokens = list(range(3, 3 + min(4, decoder.max_context)))
    expected = logits_after(*singly(0, tokens))
    if not np.isfinite(expected.max()):
        raise ModelError("The decoder gives logits that are not numbers.")
    if decoder.mixes_tokens:
        return Abilities(decoder.max_context, joins=False, vocabulary=len(expected))
    piece = PIECE if len(tokens) == 4 and agrees(([0], [tokens[:2]]), ([0], [tokens[2:]])) else 1
    longer = singly(1, list(range(7, 7 + min(12, decoder.max_context - 1))))
    together = *singly(0, tokens[:-1]), *longer, ([0, 1], [tokens[-1:], [3]])
    may_pad = decoder.max_streams > 1 and decoder.mask and (decoder.in_place or decoder.positions)
    return Abilities(piece, bool(may_pad) and agrees(*together), len(expected))
