"""Chooses each stream's next token. The random draws come with the step, so a step can be run again."""

import numpy as np

from dinfer.ir.graph import Array

# Sorting a whole vocabulary takes as long as a small model's step, and the nucleus is seldom larger.
_LIKELY = 256


def sample(logits: Array, settings: Array) -> Array:
    """Each row of `settings` is a temperature, a top_p and a draw. A row that has no number gets -1."""
    chosen = logits.argmax(axis=1)
    for row, (temperature, top_p, draw) in enumerate(settings.tolist()):
        if not np.isfinite(peak := logits[row, chosen[row]]):
            chosen[row] = -1
        elif temperature > 0:
            with np.errstate(over="ignore"):
                weights = np.exp((logits[row] - np.float64(peak)) / temperature)
            tokens = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
            totals = weights[tokens].cumsum()
            chosen[row] = tokens[totals.searchsorted(draw * totals[-1], side="right")]
    return np.asarray(chosen, np.int64)


def _nucleus(weights: Array, share: float) -> Array:
    """The fewest of the likeliest tokens that have this share of the weight, in the order of their ids."""
    needed = share * weights.sum()
    tokens = np.argpartition(-weights, min(_LIKELY, len(weights)) - 1)[:_LIKELY]
    if weights[tokens].sum() < needed:
        tokens = np.arange(len(weights))
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return np.sort(tokens[: weights[tokens].cumsum().searchsorted(needed) + 1])
