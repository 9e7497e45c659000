"""The flags that only `loadtest` has."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dinfer.errors import UsageError

_MOST_STEPS, _MOST_CONCURRENCY, _HIGHEST_RATE = 100, 10_000, 10_000_000
_DAY = 24 * 3600

_OF_MERGING = {"merge", "shards", "wait"}
_OF_BOTH = {"out", "html", "as_json", "max_p99_ms", "max_error_rate"}
_NEEDS = {
    "shards": "merge",
    "wait": "shards",
    "poisson": "rate",
    "max_outstanding": "rate",
    "tolerance": "expect",
}


def _within(least: float, most: float) -> Callable[[float | None], float | None]:
    """typer's own bounds let NaN through."""

    def check(value: float | None) -> float | None:
        if value is not None and not least <= value <= most:
            raise typer.BadParameter(f"{value:g} is not from {least:g} to {most:,.10g}.")
        return value

    return check


def _seconds(least: float, most: float, help: str) -> Any:
    return typer.Option(metavar="SECONDS", callback=_within(least, most), help=help)


Version = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The model's version. [default: the newest]")
]
Concurrency = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="Closed loop: keep N requests under way. 1,2,8 or A:B[:STEP] tries each. [default: 1]",
    ),
]
Rate = Annotated[
    str | None,
    typer.Option(
        metavar="PER_SECOND",
        help="Open loop: send at this rate, answered or not. It takes a list or range too.",
    ),
]
Poisson = Annotated[
    bool, typer.Option("--poisson", help="With --rate, make the gaps between requests random.")
]
Duration = Annotated[float, _seconds(0.01, 30 * _DAY, "How long to measure each step.")]
Warmup = Annotated[float, _seconds(0, _DAY, "How long to send before each step is measured.")]
Timeout = Annotated[float, _seconds(0.001, _DAY, "Each request's deadline.")]
ConnectTimeout = Annotated[float, _seconds(0.001, _DAY, "How long the server may take to answer at first.")]
Connections = Annotated[
    int,
    typer.Option(min=1, max=256, metavar="N", help="Connections from each process to each server address."),
]
Processes = Annotated[
    int, typer.Option(min=1, max=128, metavar="N", help="Divide the load among N processes.")
]
MaxOutstanding = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=100_000,
        metavar="N",
        help="With --rate: the most requests under way. [default: 1000, or what fits in 256 MiB]",
    ),
]
Expect = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE,FILE", help="Check every answer against files, as from `infer -w`."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        callback=_within(0, math.inf),
        help="How far floats may differ, as a share of the output's peak. [default: 1e-4]",
    ),
]
Merge = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="Only merge reports, from a file or a folder. With -, find them in a log on stdin.",
    ),
]
Shards = Annotated[int | None, typer.Option(min=1, metavar="N", help="With --merge: demand exactly N runs.")]
Wait = Annotated[float, _seconds(0, 30 * _DAY, "With --shards, how long to wait for their reports.")]
MaxP99 = Annotated[
    float | None,
    typer.Option(metavar="MS", callback=_within(0, math.inf), help="Fail if a step's p99 latency is higher."),
]
MaxErrorRate = Annotated[
    float | None,
    typer.Option(metavar="FRACTION", callback=_within(0, 1), help="Fail if a step's error rate is higher."),
]


def check_combination(context: typer.Context) -> None:
    """A flag that would have no effect is refused, not ignored."""
    given = {
        parameter.name: "NAME" if parameter.name == "name" else parameter.opts[-1]
        for parameter in context.command.params
        if parameter.name
        and getattr(context.get_parameter_source(parameter.name), "name", "") == "COMMANDLINE"
    }
    if "merge" in given:
        if unused := [flag for name, flag in given.items() if name not in _OF_MERGING | _OF_BOTH]:
            raise UsageError(
                f"--merge sends no load, so it takes no {unused[0]}. Give each path its own --merge."
            )
    elif "name" not in given:
        raise UsageError("Name the model to put under load, or give reports to --merge.")
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise UsageError(f"{given[name]} needs --{needed}.")
    if {"rate", "concurrency"} <= given.keys():
        raise UsageError("Give --concurrency or --rate, not both. --max-outstanding bounds an open loop.")


def parse_load(concurrency: str | None, rate: str | None, poisson: bool) -> tuple[str, tuple[float, ...]]:
    """The mode and the levels."""
    if rate is not None:
        return "poisson" if poisson else "constant", _parse_levels("--rate", rate, float, _HIGHEST_RATE)
    text = "1" if concurrency is None else concurrency
    return "closed", _parse_levels("--concurrency", text, int, _MOST_CONCURRENCY)


def _parse_levels(flag: str, text: str, number: Callable[[str], float], most: int) -> tuple[float, ...]:
    levels: list[float] = []
    try:
        for part in text.split(","):
            numbers = list(map(number, part.split(":")))
            first, last, step = numbers if len(numbers) > 2 else (numbers[0], numbers[-1], 1)
            if not (0 < first <= last <= most and 0 < step <= most):
                raise ValueError
            count = int(min((last - first) / step + 1e-9, _MOST_STEPS)) + 1
            levels += [round(first + step * index, 9) or first for index in range(count)]
    except ValueError:
        kind = "whole numbers" if number is int else "numbers"
        raise UsageError(
            f"{flag} takes N, N,N,... or A:B[:STEP], with {kind} above 0 and up to {most:,}, not {text!r}."
        ) from None
    if len(levels) > _MOST_STEPS:
        raise UsageError(f"{flag} {text} has over {_MOST_STEPS} steps; take larger ones, as in A:B:STEP.")
    return tuple(levels)
