from pathlib import Path
from typing import Annotated

import typer

from dinfer.cli.flags import shared as flags
from dinfer.formatting import format_bytes


def convert(
    model: flags.ModelFile,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="X.onnx or X.tosa.", show_default=False)],
    shape: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=1,128", help="Fix the free dimensions of an input."),
    ] = None,
    signature: flags.SignatureName = None,
) -> None:
    """Write a model as ONNX or TOSA. If any layer cannot be lowered, list them all and write nothing."""
    from dinfer.cli import console
    from dinfer.compiler.lowering.export import export, single_batches, target_of
    from dinfer.compiler.planner.planning import check_shapes
    from dinfer.ir.dialects.files import read_model

    shapes, target = flags.parse_shapes(shape), target_of(out, model)
    graph = read_model(model, signature)
    given = check_shapes(graph, shapes)
    assumed = single_batches(graph, target, given)
    written = export(graph, target, out, given | assumed)
    size = format_bytes(out.stat().st_size)
    console.print_line(f"Wrote {out}: {len(written.layers)} layers, {size}.")
    for name, sizes in assumed.items():
        console.print_line(f"The input {name!r} is fixed at {list(sizes)}; --shape gives another batch.")
    for state in written.state:
        console.print_line(f"State: give the output {state.after!r} to the next run as {state.before!r}.")
