"""A comparison as people read it."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.progress
from rich.console import Console

from dinfer.cli.console import print_line, print_table
from dinfer.errors import listing
from dinfer.formatting import shortened
from dinfer.ir.graph import format_shape
from dinfer.measure.verify.layerwise import Progress
from dinfer.measure.verify.report import LayerResult, Report, TensorResult

_WORST_SHOWN = 10
_REASONS_SHOWN = 8
_FIGURES = ("Largest error", "RMSE", "Cosine", "Tolerance used")


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """On stderr, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", rich.progress.BarColumn(), rich.progress.MofNCompleteColumn())
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Running the whole model", total=None)
        yield lambda done, total: bar.update(
            task, description="Comparing layers", completed=done, total=total
        )


def print_report(report: Report, inputs: Mapping[str, Any], folder: Path | None, command: str | None) -> None:
    _print_scope(report, inputs)
    _print_skipped([layer for layer in report.layers if layer.skipped])
    _print_worst(report.layers)
    _print_outputs("End to end", report.outputs)
    _print_outputs(f"{report.stages} stages against uncut", report.cut)
    if report.first is not None:
        if report.failure:
            _paragraph(f"The whole model fails: {report.failure}")
        _print_first(report.first)
    if command is not None:
        _paragraph(f"Wrote that layer to {folder}. To see the fault again, run this there:")
        print_line(f"  {command}")
    elif folder is not None:
        _paragraph(f"No layer is out of tolerance, so nothing was written to {folder}.")
    _paragraph(f"FAILED. {report.problem}" if report.problem else f"Passed. {_what_passed(report)}")


def _print_scope(report: Report, inputs: Mapping[str, Any]) -> None:
    shapes = ", ".join(f"{name} {format_shape(shape)}" for name, shape in list(inputs["shapes"].items())[:6])
    shapes = (shapes or "none") + (", ..." if len(inputs["shapes"]) > 6 else "")
    if inputs["seed"] is None:
        print_line(f"Inputs from files: {shapes}")
    else:
        print_line(f"Random inputs, seed {inputs['seed']}: {shapes}. Real ones (-d) can show larger errors.")
    if report.layers:
        pairs = Counter((layer.backend, layer.against) for layer in report.compared if layer.backend)
        sides = "; ".join(f"{count} on {ours} against {theirs}" for (ours, theirs), count in pairs.items())
        print_line(f"Compared {len(report.compared)} of {len(report.layers)} layers{sides and ': '}{sides}.")


def _print_skipped(layers: Sequence[LayerResult]) -> None:
    by_reason: dict[str | None, list[str]] = {}
    for layer in layers:
        by_reason.setdefault(layer.skipped, []).append(layer.layer.name)
    ranked = sorted(by_reason.items(), key=lambda entry: -len(entry[1]))
    rows = [(len(names), shortened(names[0]), reason) for reason, names in ranked[:_REASONS_SHOWN]]
    if rest := sum(len(names) for _, names in ranked[_REASONS_SHOWN:]):
        rows.append((rest, "", "other reasons, which --json lists"))
    if rows:
        print_line()
        print_table(("Skipped", "Such as", "Reason"), rows)


def _print_worst(layers: Sequence[LayerResult]) -> None:
    """A layer's number is its place in the `layers` of --json, which has its whole name."""
    differing = [(index, layer) for index, layer in enumerate(layers) if layer.used]
    differing.sort(key=lambda entry: _badness(entry[1]), reverse=True)
    rows = [
        (index, shortened(x.layer.name), x.layer.op_type, *(_figures(x.worst) if x.worst else ["fails"]))
        for index, x in differing[:_WORST_SHOWN]
    ]
    if rows:
        print_line()
        print_table(("#", "Worst layers", "Operator", *_FIGURES), rows)
    elif any(not layer.skipped for layer in layers):
        _paragraph("Every layer that was compared is identical on both sides.")


def _badness(layer: LayerResult) -> tuple[float, float]:
    """Many quantized layers are off by one step. The worse has more such values."""
    found = layer.worst.difference if layer.worst else None
    return layer.used, found.differing / max(found.elements, 1) if found else 1.0


def _print_outputs(heading: str, tensors: Sequence[TensorResult]) -> None:
    if tensors:
        print_line()
        print_table((heading, *_FIGURES), ((shortened(tensor.name), *_figures(tensor)) for tensor in tensors))


def _print_first(layer: LayerResult) -> None:
    _paragraph(f"First out of tolerance: {layer.layer.name} ({layer.layer.op})")
    if layer.layer.origins:
        print_line(f"  Made from {listing(layer.layer.origins)}; --no-optimize keeps them apart.")
    if layer.companions:
        print_line(f"  Run with {listing(companion.name for companion in layer.companions)}.")
    if layer.failure:
        print_line(f"  {layer.failure}")
    for tensor in layer.tensors:
        if (found := tensor.difference) is None or tensor.used <= 1:
            continue
        place = (
            f"{found.differing:,} of {found.elements:,} values differ, the most at {list(found.index or ())}"
        )
        what = found.mismatch or f"{place}, by {found}"
        print_line(f"  In {shortened(tensor.name)!r}, on {layer.backend} against {layer.against}: {what}.")


def _figures(tensor: TensorResult) -> tuple[str, ...]:
    found = tensor.difference
    used = f"{tensor.used:.0%}" if tensor.used < 10 else f"{tensor.used:.3g}×"
    if tensor.tolerance is None:
        used = f"not judged: {tensor.reason}"
    elif tensor.used == math.inf:
        used = "none allowed"
    if found is None or found.mismatch:
        return str(found or ""), "", "", used
    return str(found), f"{found.rmse:.3g}", "" if found.cosine is None else f"{found.cosine:.6f}", used


def _what_passed(report: Report) -> str:
    if not report.layers:
        return "The cut changes no output beyond tolerance."
    skipped = len(report.layers) - len(report.compared)
    text = "No layer is out of tolerance" + (f", though {skipped} went uncompared." if skipped else ".")
    if any(
        tensor.difference and tensor.difference.differing for tensor in report.outputs if not tensor.tolerance
    ):
        text += " The outputs differ as shown; --output-tolerance sets a bound for them."
    return text


def _paragraph(text: str) -> None:
    print_line()
    print_line(text)
