from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from dinfer.cli import options as flags
from dinfer.errors import UsageError


def plan(
    model: flags.ModelFile,
    compute: flags.Compute = None,
    stages: flags.Stages = None,
    shape: flags.Shapes = None,
    signature: flags.SignatureName = None,
    option: flags.BackendOptions = None,
    no_optimize: flags.NoOptimize = False,
    fp16: flags.Fp16 = False,
    remote: flags.Remote = None,
    token_file: flags.TokenFile = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan as a page that needs no network.")
    ] = None,
    dot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan for Graphviz.")] = None,
    visualize: Annotated[
        bool,
        typer.Option("-v", "--visualize", help="As --dot, to the model's name with .dot, in this folder."),
    ] = False,
    no_fallback: flags.NoFallback = False,
    as_json: flags.AsJson = False,
) -> None:
    """Show where each layer of a model goes, and why."""
    from dinfer.cli import console, views
    from dinfer.coordinator.backends import open_backends
    from dinfer.dialects.files import read_model
    from dinfer.passes import Optimization
    from dinfer.pictures import plan_to_dot, plan_to_html
    from dinfer.planner import make_plan
    from dinfer.planner.explain import explain
    from dinfer.runtime.advisors import Advisors

    shapes, options = flags.parse_shapes(shape), flags.parse_options(option)
    optimization = Optimization(not no_optimize, fp16)
    graph = read_model(model, signature)
    with open_backends(graph, compute, options, remote or (), token_file) as backends:
        advisors = Advisors(cache(backends.advisor), not no_fallback)
        planned = make_plan(graph, backends.choices.values(), advisors, stages, shapes, optimization)
    if visualize and dot is None:
        dot = Path(f"{Path(model).stem}.dot")
    if html is not None:
        _write(html, plan_to_html(planned, Path(model).name))
    if dot is not None:
        _write(dot, plan_to_dot(planned))
    if as_json:
        console.print_json(explain(planned))
        return
    views.print_plan(explain(planned), layers)
    if written := [str(path) for path in (html, dot) if path is not None]:
        console.print_line()
        console.print_line(f"Wrote {' and '.join(written)}.")


def _write(path: Path, text: str) -> None:
    from dinfer.tensorfiles import replace_files

    if path.suffix.lower() in (".onnx", ".tflite"):
        raise UsageError(f"A picture would overwrite a model at {path}; name an .html or .dot file.")
    replace_files({path: lambda file: file.write(text.encode())})
