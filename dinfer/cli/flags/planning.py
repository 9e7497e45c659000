"""The flags that steer the planner, for `plan`, `serve` and `run`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dinfer.cli.flags.shared import parse_shapes
from dinfer.cli.flags.tensors import input_sets
from dinfer.errors import UsageError

if TYPE_CHECKING:
    from dinfer.ir.graph import Array

Goal = Annotated[
    str | None,
    typer.Option("--goal", metavar="latency|throughput", help="Measure, and plan for this."),
]
TuneSeconds = Annotated[
    float, typer.Option("--tune-seconds", min=0, metavar="SECONDS", help="The time that measuring may take.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--sample", metavar="FILE,FILE", help="Real inputs to measure and check candidates on, as for -d."
    ),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        "--tolerance",
        min=0,
        metavar="SHARE",
        help="Let auto accept errors up to this share of an output's peak.",
    ),
]
Pins = Annotated[
    list[str] | None,
    typer.Option("--pin", metavar="PATTERN=BACKEND", help="Tie layers to a backend, by name or operator."),
]
KeepSlivers = Annotated[
    bool, typer.Option("--keep-slivers", help="Keep partitions that cost more in boundaries than they gain.")
]
MaxPartitions = Annotated[
    int | None,
    typer.Option("--max-partitions", min=1, metavar="N", help="Merge partitions down to this many."),
]
WorkerMemory = Annotated[
    str | None,
    typer.Option(
        "--worker-memory", metavar="SIZE", help="Cut the model to fit this. [default: what workers report]"
    ),
]
PlanFile = Annotated[
    Path | None, typer.Option("--plan", metavar="FILE", help="Use a plan from `dinfer plan --out`.")
]
Replicas = Annotated[
    str | None,
    typer.Option(
        "--replicas",
        metavar="N|MIN:MAX",
        help="Workers for each stage; a range scales with the load. [default: fill an embedded Ray's cores]",
    ),
]
Resources = Annotated[
    list[str] | None,
    typer.Option(
        "--resource", metavar="BACKEND.NAME=AMOUNT", help="What each of a backend's workers asks Ray for."
    ),
]


def parse_pins(entries: list[str] | None) -> dict[str, str]:
    pins: dict[str, str] = {}
    for entry in entries or ():
        pattern, _, backend = entry.rpartition("=")
        if not pattern or not backend:
            raise UsageError(f"--pin takes PATTERN=BACKEND, such as 'conv*=mock', not {entry!r}.")
        pins.setdefault(pattern, backend)
    return pins


def parse_replicas(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)) is None:
        raise UsageError(f"--replicas takes N or MIN:MAX, not {text!r}.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def parse_resources(entries: list[str] | None) -> dict[str, float]:
    resources = {}
    for entry in entries or ():
        key, _, amount = entry.rpartition("=")
        try:
            resources[key] = float(amount)
        except ValueError:
            raise UsageError(
                f"--resource takes BACKEND.NAME=AMOUNT, such as mock.npu=1, not {entry!r}."
            ) from None
    return resources


def read_samples(
    model: str,
    signature: str | None,
    files: list[str] | None,
    shapes: list[str] | None,
    *normalization: str | None,
) -> list[dict[str, "Array"]]:
    """`normalization` is --scale, --mean and --std."""
    if not files:
        if any(normalization):
            raise UsageError("--scale, --mean and --std apply to images, and --sample gives none.")
        return []
    from dinfer.ir.dialects.files import read_model

    graph, (scale, mean, std) = read_model(model, signature), normalization
    return input_sets(
        graph.input_infos,
        data=files,
        scale=scale,
        mean=mean,
        std=std,
        typical=parse_shapes(shapes),
        aliases=graph.input_aliases,
    )
