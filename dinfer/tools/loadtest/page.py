"""A report as one page that needs nothing else, and has no script."""

import base64
import hashlib
import math
from collections.abc import Callable, Iterator
from html import escape
from importlib import resources

from dinfer.formatting import printable
from dinfer.tools.loadtest.charts import Line, Point, chart
from dinfer.tools.loadtest.latencies import Latencies
from dinfer.tools.loadtest.measurement import Moment
from dinfer.tools.loadtest.summary import StepSummary, Summary
from dinfer.tools.loadtest.tables import Table, describe_run, errors_table, format_ms, steps_table
from dinfer.tools.loadtest.verdict import Verdict

_COLOURS = _BLUE, _ORANGE, *_ = "#3b74dd", "#e08a1e", "#2a9d78", "#9463d6", "#c9578f", "#7d8798"
_RED = "#d64545"
_NINES = {0.0: "0", math.log10(2): "50", 1.0: "90", 2.0: "99", 3.0: "99.9", 4.0: "99.99"}


def report_as_html(summary: Summary, verdict: Verdict) -> str:
    style = (resources.files(__package__) / "page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    settings = summary.settings
    notes = [
        f'<p class="{kind}">{"<br>".join(map(_text, sentences))}</p>'
        for kind, sentences in (("failure", verdict.failures), ("warning", verdict.warnings))
        if sentences
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; base-uri 'none'; img-src data:; style-src 'sha256-{digest}'">
<link rel="icon" href="data:,">
<title>{_text(settings.model)}: load test</title>
<style>{style}</style>
<header>
<div><p class="soft">dinfer load test of {_text(settings.url)}</p><h1>{_text(settings.model)}</h1>
<p class="soft">{_text(describe_run(summary))}</p></div>
<dl>{_headline(summary, verdict)}</dl>
</header>
{"".join(notes)}
{_table("steps", steps_table(summary))}
{_table("errors", errors_table(summary))}
<main>{"".join(_charts(summary))}</main>
<p class="soft">Inputs: {_text("; ".join(settings.inputs) or "none")}.
Sent from {_text(", ".join(sorted({shard.host for shard in summary.shards})))}.</p>
</html>
"""


def _text(value: str) -> str:
    return escape(printable(value))


def _headline(summary: Summary, verdict: Verdict) -> str:
    figures = {"Result": "Failed" if verdict.failures else "Passed"}
    if peak := summary.peak:
        figures[f"Answers a second{summary.where(peak)}"] = f"{peak.measured.throughput:,.1f}"
        figures |= {name: f"{format_ms(peak.latency_ms[name])} ms" for name in ("p50", "p99")}
    figures["Errors"] = f"{summary.errors.total():,}"
    return "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())


def _table(name: str, table: Table) -> str:
    headers, rows = table
    head = "".join(f"<th>{header}</th>" for header in headers)
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<section class="card" id="{name}"><table><tr>{head}</tr>{body}</table></section>' if rows else ""


def _charts(summary: Summary) -> Iterator[str]:
    steps, level = summary.steps, summary.settings.level_name.capitalize()
    if len(steps) > 1:
        in_order = sorted(steps, key=lambda step: step.level)
        answers = [(step.level, step.measured.throughput) for step in in_order]
        yield chart("Throughput by load", level, [Line("answers a second", _BLUE, [answers])])
        latencies = [
            Line(name, colour, [[(step.level, ms) for step in in_order if (ms := step.latency_ms[name])]])
            for name, colour in (("p50", _BLUE), ("p99", _ORANGE))
        ]
        yield chart("Latency by load, ms", level, latencies)
    rates = [Line("answers", _BLUE, _over_time(summary, lambda each, seconds: each.answers / seconds))]
    if summary.errors:
        rates.append(Line("errors", _RED, _over_time(summary, lambda each, seconds: each.errors / seconds)))
    yield chart("Requests a second over time", "Seconds", rates)
    longest = _over_time(summary, lambda each, _: each.longest_ms if each.timed else None)
    mean = _over_time(summary, lambda each, _: each.total_ms / each.timed if each.timed else None)
    yield chart(
        "Latency over time, ms", "Seconds", [Line("longest", _ORANGE, longest), Line("mean", _BLUE, mean)]
    )
    shown = steps[:: -math.ceil(len(steps) / len(_COLOURS)) or -1][::-1]  # a long sweep is thinned out
    spreads = [
        Line(f"{level.lower()} {step.level:,.10g}", colour, [_spread(step)])
        for step, colour in zip(shown, _COLOURS, strict=False)
    ]
    yield chart("Latency by percentile, ms", "Percentile", spreads, _NINES)


def _over_time(summary: Summary, figure: Callable[[Moment, float], float | None]) -> list[list[Point]]:
    """A run of points for each window. `figure` is given a moment, and its seconds in the window."""
    grain, runs = summary.settings.moment_seconds, []
    windows = [(window, step.measured.timeline) for step in summary.steps for window in step.measured.windows]
    origin = min((start for (start, _), _ in windows), default=0)
    for (start, end), timeline in windows:
        run = []
        for index in range(int(start / grain), int(end / grain) + 1):
            since, until = max(start, index * grain), min(end, (index + 1) * grain)
            if until - since < min(grain, end - start) / 3:  # a sliver at either end has too few requests
                continue
            if (value := figure(timeline.get(index, Moment()), until - since)) is not None:
                run.append(((since + until) / 2 - origin, value))
        runs.append(run)
    return runs


def _spread(step: StepSummary) -> list[Point]:
    """Each further nine takes the same width, as far as there were requests to tell."""
    latencies = Latencies([step.measured.histogram])
    if not latencies.count:
        return []
    most = min(max(_NINES), math.log10(2 * latencies.count))
    nines = [most * count / 80 for count in range(81)]
    return list(zip(nines, latencies.percentiles_ms([100 - 100 / 10**each for each in nines]), strict=True))
