"""The words and tables that the terminal and the page have in common."""

from dinfer.tools.loadtest.summary import Summary

Table = tuple[list[str], list[list[str]]]

_LATENCIES = ("p50", "p90", "p95", "p99", "p99.9", "max")
_LOOPS = {"closed": "closed loop", "constant": "open loop", "poisson": "open loop with Poisson arrivals"}


def describe_run(summary: Summary) -> str:
    settings = summary.settings
    parts = [
        _LOOPS.get(settings.mode, settings.mode),
        f"{settings.duration:g} s" + " a step" * (len(settings.levels) > 1),
        f"{settings.warmup:g} s of warm-up" if settings.warmup else "",
        f"{len(summary.shards)} shards" * (len(summary.shards) > 1),
        "answers checked" * settings.checked,
    ]
    return ", ".join(filter(None, parts))


def steps_table(summary: Summary) -> Table:
    level = summary.settings.level_name.capitalize()
    headers = [level, "Requests", "Errors", "Answers/s", *(f"{name} ms" for name in _LATENCIES)]
    return headers, [
        [
            f"{step.level:,.10g}",
            f"{step.requests:,}",
            f"{step.measured.failed:,}",
            f"{step.measured.throughput:,.1f}",
            *(format_ms(step.latency_ms[name]) for name in _LATENCIES),
        ]
        for step in summary.steps
    ]


def errors_table(summary: Summary) -> Table:
    return ["Status", "Count", "Example"], [
        [status, f"{count:,}", summary.error_examples.get(status, "")]
        for status, count in summary.errors.most_common()
    ]


def format_ms(value: float | None) -> str:
    """To about the three figures that the histogram keeps."""
    return "-" if value is None else f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
