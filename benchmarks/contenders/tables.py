"""The figures and the targets, as Markdown."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from contenders.contender import CONCURRENCY
from contenders.figures import (
    CPU,
    DINFER,
    ENGINE,
    LABELS,
    LATENCY,
    RAY_SERVE,
    THROUGHPUT,
    TRITON,
    TRITON_BATCHED,
    TUNED,
    Figures,
    in_the_means,
)
from contenders.models import IN_THE_MEANS, MINILM, SMALLEST

_TITLES = {
    THROUGHPUT: f"Requests a second at concurrency {CONCURRENCY}",
    LATENCY: "Median latency at concurrency 1, in ms",
    CPU: f"CPU time of all its processes for a request at concurrency {CONCURRENCY}, in ms",
}
_PAIRS = ((DINFER, TRITON), (DINFER, RAY_SERVE), (DINFER, ENGINE), (TUNED, TRITON_BATCHED))
_SLOW_MODEL_MS = 5
# Triton's C++ onnxruntime backend against its Python backend. It is in no package, so it cannot take a turn.
_CPP_BACKEND = {SMALLEST: 2.3, "st_mobilenet_v2_035_f32": 1.7, MINILM: 1.2}


class Verdict(NamedTuple):
    what: str
    ratio: float
    target: float
    is_ceiling: bool

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.target if self.is_ceiling else self.ratio >= self.target


def verdicts(figures: Figures) -> Iterator[Verdict]:
    for what, measure, ours, theirs, summary, target in (
        ("Throughput against Triton", THROUGHPUT, DINFER, TRITON, geometric_mean, 1.25),
        ("The same, on the worst model", THROUGHPUT, DINFER, TRITON, min, 1.0),
        ("Auto against Triton's best", THROUGHPUT, TUNED, TRITON_BATCHED, geometric_mean, 1.5),
        ("Throughput against Ray Serve", THROUGHPUT, DINFER, RAY_SERVE, geometric_mean, 3.5),
        ("Latency against Triton", LATENCY, DINFER, TRITON, geometric_mean, 0.8),
    ):
        by_model = figures.ratios(measure, ours, theirs)
        if theirs == TRITON_BATCHED:  # nobody would turn Triton's batching on where it loses
            plain = figures.ratios(measure, ours, TRITON)
            by_model = {model: min(ratio, plain.get(model, ratio)) for model, ratio in by_model.items()}
        if ratios := in_the_means(by_model):
            part = f" ({len(ratios)} of {len(IN_THE_MEANS)} models)" * (len(ratios) < len(IN_THE_MEANS))
            yield Verdict(what + part, summary(ratios), target, is_ceiling=measure == LATENCY)
    for model, ratio in figures.ratios(THROUGHPUT, DINFER, TRITON).items():
        if model in _CPP_BACKEND:
            yield Verdict(f"Throughput against Triton: {model}", ratio, _CPP_BACKEND[model], is_ceiling=False)
    for model, ratio in figures.ratios(THROUGHPUT, DINFER, ENGINE).items():
        if figures.median(LATENCY, model, ENGINE) >= _SLOW_MODEL_MS:
            yield Verdict(f"Throughput against the bare engine: {model}", ratio, 0.9, is_ceiling=False)


def markdown(figures: Figures) -> str:
    parts = [f"{figures.setting} Figures are medians ± half their range. Triton has its Python backend."]
    for measure, title in _TITLES.items():
        if figures.contenders(measure):
            parts += [f"### {title}", _measure_table(figures, measure)]
    if rows := [_verdict_row(verdict) for verdict in verdicts(figures)]:
        parts += ["### Targets", _table(["Measure", "Figure", "Target", "Verdict"], rows)]
    if choices := dict.fromkeys(f"{turn.model}: {turn.choice}" for turn in figures.turns if turn.choice):
        parts.append(f"`-c auto` chose, for {'; '.join(choices)}.")
    taken = [turn.taken_by_idle for turn in figures.turns]
    parts.append(
        f"Idle contenders took {median(taken):.1%} of the machine in the median turn, and {max(taken):.1%} "
        f"at most. Each turn's throughput is credited with that."
    )
    return "\n\n".join(parts)


def _measure_table(figures: Figures, measure: str) -> str:
    names = figures.contenders(measure)
    ratios = {pair: found for pair in _PAIRS if (found := figures.ratios(measure, *pair))}
    rows = [
        [
            model if model in IN_THE_MEANS else f"{model} (not in the mean)",
            *(_with_spread(figures.values(measure, model, name)) for name in names),
            *(f"{each[model]:.2f}×" for each in ratios.values()),
        ]
        for model in figures.models
    ]
    means = [f"**{geometric_mean(x):.2f}×**" for x in map(in_the_means, ratios.values()) if x]
    if means:
        rows.append(["Geometric mean", *[""] * len(names), *means])
    return _table(["Model", *map(LABELS.get, names), *(" / ".join(pair) for pair in ratios)], rows)


def _with_spread(values: Sequence[float]) -> str:
    middle = median(values)
    figure = f"{middle:,.0f}" if middle >= 100 else f"{middle:#.3g}"
    return f"{figure} ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 else figure


def _verdict_row(verdict: Verdict) -> list[str]:
    target = f"{verdict.target}× or {'less' if verdict.is_ceiling else 'more'}"
    return [verdict.what, f"{verdict.ratio:.2f}×", target, "Met" if verdict.is_met else "**Missed**"]


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
