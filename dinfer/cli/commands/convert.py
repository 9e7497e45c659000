from pathlib import Path
from typing import Annotated, Any

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.formatting import format_bytes

_FLAGS = OptionFlags("shapes", "signature", shapes={"help": "Fix the free dimensions of an input."})


@_FLAGS.add_to()
def convert(
    model: flags.ModelFile,
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            metavar="FILE",
            help="The file to write, which ends in .onnx or .tosa.",
            show_default=False,
        ),
    ],
    **given: Any,
) -> None:
    """Write a model as ONNX or TOSA. If any layer cannot be lowered, list them all and write nothing."""
    from dinfer.cli import console
    from dinfer.compiler.lowering.export import export, single_batches, target_of
    from dinfer.compiler.planner.planning import check_shapes
    from dinfer.ir.dialects.files import read_model

    options, target = _FLAGS.read(given), target_of(out, model)
    graph = read_model(model, options.signature)
    shapes = check_shapes(graph, options.shapes or {})
    assumed = single_batches(graph, target, shapes)
    written = export(graph, target, out, shapes | assumed)
    size = format_bytes(out.stat().st_size)
    console.print_line(f"Wrote {out}: {len(written.layers)} layers, {size}.")
    for name, sizes in assumed.items():
        console.print_line(f"The input {name!r} is fixed at {list(sizes)}; --shape gives another batch.")
    for state in written.state:
        console.print_line(f"State: give the output {state.after!r} to the next run as {state.before!r}.")
