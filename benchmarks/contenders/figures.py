"""What a run of peers.py measured, and the medians and ratios of that."""

import statistics
from dataclasses import dataclass

from contenders.models import IN_THE_MEANS, OTHERS

ENGINE, TRITON, RAY_SERVE, DINFER = "engine", "triton", "ray-serve", "dinfer"
TRITON_BATCHED, TUNED = "triton-batched", "dinfer-auto"
LABELS = {
    ENGINE: "Bare engine",
    TRITON: "Triton",
    RAY_SERVE: "Ray Serve",
    DINFER: "dinfer",
    TRITON_BATCHED: "Triton, batching",
    TUNED: "dinfer, auto",
}
THROUGHPUT, LATENCY, CPU = "credited_throughput", "latency_ms", "cpu_ms"


@dataclass(frozen=True)
class Turn:
    model: str
    contender: str
    requests_per_second: float
    latency_ms: float | None
    cpu_ms: float
    taken_by_idle: float
    """The share of the machine that the other contenders used meanwhile."""
    choice: str

    @property
    def credited_throughput(self) -> float:
        """As if it had had that share too, so that dinfer gains nothing from its idle Ray."""
        return self.requests_per_second / (1 - self.taken_by_idle)


@dataclass(frozen=True)
class Figures:
    setting: str
    turns: list[Turn]

    @property
    def models(self) -> list[str]:
        return [name for name in (*IN_THE_MEANS, *OTHERS) if any(x.model == name for x in self.turns)]

    def contenders(self, measure: str) -> list[str]:
        return [name for name in LABELS if any(self.values(measure, model, name) for model in self.models)]

    def values(self, measure: str, model: str, contender: str) -> list[float]:
        turns = (turn for turn in self.turns if (turn.model, turn.contender) == (model, contender))
        return [value for turn in turns if (value := getattr(turn, measure)) is not None]

    def median(self, measure: str, model: str, contender: str) -> float:
        return statistics.median(self.values(measure, model, contender))

    def ratios(self, measure: str, ours: str, theirs: str) -> dict[str, float]:
        """For each model that both ran."""
        return {
            model: self.median(measure, model, ours) / self.median(measure, model, theirs)
            for model in self.models
            if self.values(measure, model, ours) and self.values(measure, model, theirs)
        }


def in_the_means(ratios: dict[str, float]) -> list[float]:
    return [ratio for model, ratio in ratios.items() if model in IN_THE_MEANS]
