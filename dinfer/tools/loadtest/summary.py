"""The figures that a report adds up to."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dinfer.tools.loadtest.latencies import Latencies
from dinfer.tools.loadtest.measurement import Measurement, combine
from dinfer.tools.loadtest.report import Report

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class StepSummary:
    level: float
    """Over all the shards."""
    measured: Measurement
    latency_ms: dict[str, float | None]
    """None where no request was timed."""
    overlap: float
    """The share of the time in which every shard was running."""

    @property
    def requests(self) -> int:
        return self.measured.succeeded + self.measured.failed

    @property
    def error_rate(self) -> float:
        return self.measured.failed / max(1, self.requests)


class Summary:
    def __init__(self, report: Report) -> None:
        self.settings, self.shards = report.settings, report.shards
        self.steps: list[StepSummary] = []
        for index, level in enumerate(self.settings.levels):
            parts = [part for shard in self.shards for part in shard.steps[index : index + 1] if part.windows]
            if parts:
                whole = combine(parts)
                self.steps.append(
                    StepSummary(level * len(parts), whole, _latency_ms(whole), _overlap(parts, whole))
                )
        self.interrupted = any(shard.interrupted for shard in self.shards)
        self.peak = max(self.steps, key=lambda step: step.measured.throughput, default=None)
        self.requests = sum(step.requests for step in self.steps)
        self.errors = sum((Counter(step.measured.errors) for step in self.steps), Counter[str]())
        self.error_examples = {
            status: text for step in self.steps for status, text in step.measured.error_examples.items()
        }

    def where(self, step: StepSummary) -> str:
        """Words that tell a sweep's steps apart in a sentence."""
        return f" at {self.settings.level_name} {step.level:,.10g}" if len(self.settings.levels) > 1 else ""

    def as_json(self) -> dict[str, Any]:
        """A sweep's speed is that of its best step, but its errors are those of all."""
        return {
            "throughput": round(self.peak.measured.throughput, 3) if self.peak else 0.0,
            "latency_ms": self.peak.latency_ms if self.peak else dict.fromkeys([*PERCENTILES, "mean"]),
            "requests": self.requests,
            "errors": self.errors.total(),
            "error_rate": self.errors.total() / max(1, self.requests),
            "errors_by_status": dict(self.errors.most_common()),
            "interrupted": self.interrupted,
            "steps": [self._step_as_json(step) for step in self.steps],
        }

    def _step_as_json(self, step: StepSummary) -> dict[str, Any]:
        return {
            self.settings.level_name: step.level if self.settings.is_open_loop else int(step.level),
            "seconds": round(step.measured.seconds, 3),
            "overlap": round(step.overlap, 3),
            "throughput": round(step.measured.throughput, 3),
            "latency_ms": step.latency_ms,
            "requests": step.requests,
            "errors": step.measured.failed,
            "error_rate": step.error_rate,
            "errors_by_status": step.measured.errors,
        }


def _latency_ms(measured: Measurement) -> dict[str, float | None]:
    latencies = Latencies([measured.histogram])
    if not latencies.count:
        return dict.fromkeys([*PERCENTILES, "mean"])
    values = latencies.percentiles_ms(list(PERCENTILES.values()))
    mean = sum(moment.total_ms for moment in measured.timeline.values()) / latencies.count
    return {**dict(zip(PERCENTILES, values, strict=True)), "mean": round(mean, 3)}


def _overlap(parts: list[Measurement], whole: Measurement) -> float:
    together = min(part.windows[-1][1] for part in parts) - max(part.windows[0][0] for part in parts)
    return max(0.0, together) / whole.seconds
