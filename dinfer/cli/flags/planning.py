"""The flag that gives the planner real inputs, for `plan`, `serve` and `run`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dinfer.cli.flags.tensors import input_sets
from dinfer.errors import UsageError
from dinfer.options.declaring import Section
from dinfer.options.model import LoadOptions

if TYPE_CHECKING:
    from dinfer.ir.graph import Array

Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--sample", metavar="FILE,FILE", help="Real inputs to measure and check candidates on, as for -d."
    ),
]
SAMPLE_SECTIONS = dict.fromkeys(("sample", "scale", "mean", "std"), Section.TUNING)


def read_samples(
    model: str,
    options: LoadOptions,
    files: list[str] | None,
    *normalization: str | None,
) -> list[dict[str, "Array"]]:
    """`normalization` is --scale, --mean and --std."""
    if not files:
        if any(normalization):
            raise UsageError("--scale, --mean and --std apply to images, and --sample gives none.")
        return []
    from dinfer.ir.dialects.files import read_model

    graph, (scale, mean, std) = read_model(model, options.signature), normalization
    return input_sets(
        graph.input_infos,
        data=files,
        scale=scale,
        mean=mean,
        std=std,
        typical=options.shapes,
        aliases=graph.input_aliases,
    )
