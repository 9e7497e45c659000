"""Whether a run passed, and whether its figures can be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass

from dinfer.tools.loadtest.measurement import WRONG_ANSWER
from dinfer.tools.loadtest.summary import StepSummary, Summary

_BUSY_CPU_SHARE = 0.7  # gRPC's own threads take much of the rest
_LEAST_LAG_MS, _LAG_SHARE_OF_LATENCY = 2.0, 0.1
_LEAST_OVERLAP = 0.9


@dataclass(frozen=True)
class Verdict:
    failures: list[str]
    warnings: list[str]


def judge(summary: Summary, max_p99_ms: float | None = None, max_error_rate: float | None = None) -> Verdict:
    failures = ["The run was interrupted before its end."] if summary.interrupted else []
    warnings: list[str] = []
    for step in summary.steps:
        failures += _failures(step, summary.where(step), max_p99_ms, max_error_rate)
        warnings += _warnings(step, summary.where(step))
    return Verdict(failures, warnings)


def _failures(
    step: StepSummary, where: str, max_p99_ms: float | None, max_error_rate: float | None
) -> Iterator[str]:
    measured, p99 = step.measured, step.latency_ms["p99"]
    if wrong := measured.errors.get(WRONG_ANSWER):
        example = measured.error_examples.get(WRONG_ANSWER, "")
        yield f"{wrong:,} of {step.requests:,} answers were wrong{where}. {example}"
    elif not measured.succeeded:
        causes = (f" {status}: {measured.error_examples.get(status, '')}" for status in measured.errors)
        yield f"No request succeeded{where}.{next(causes, ' None was due in so short a time.')}"
    if max_p99_ms is not None and p99 is not None and p99 > max_p99_ms:
        yield f"The p99 latency{where} is {p99:g} ms, over the limit of {max_p99_ms:g} ms."
    if max_error_rate is not None and step.error_rate > max_error_rate:
        yield (
            f"The error rate{where} is {step.error_rate:.3g} ({measured.failed:,} of {step.requests:,}), "
            f"over the limit of {max_error_rate:g}."
        )


def _warnings(step: StepSummary, where: str) -> Iterator[str]:
    measured = step.measured
    if measured.cpu_share >= _BUSY_CPU_SHARE:
        yield (
            f"The load generator is the bottleneck{where}: its loop took {measured.cpu_share:.0%} of a core. "
            "The server may be faster than this; add --processes or shards."
        )
    elif measured.lag_ms >= max(_LEAST_LAG_MS, _LAG_SHARE_OF_LATENCY * (step.latency_ms["min"] or 0)):
        yield (
            f"The load generator may be the bottleneck{where}: it ran {measured.lag_ms:.1f} ms late on "
            "average, which counts as latency. Give it more CPU."
        )
    if measured.held_back:
        yield (
            f"--max-outstanding held back {measured.held_back:,} requests{where}. "
            "Their wait counts as latency, but the server did not get the whole rate."
        )
    if step.overlap < _LEAST_OVERLAP:
        yield (
            f"The shards all ran together for only {step.overlap:.0%} of the time{where}. Throughput is the "
            "average over the time when any ran, so the server had less than their whole load."
        )
