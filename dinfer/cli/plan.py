from functools import cache
from typing import Annotated

import typer

from dinfer.cli import options as flags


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
    no_fallback: flags.NoFallback = False,
    as_json: flags.AsJson = False,
) -> None:
    """Show where each layer of a model goes, and why."""
    from dinfer.cli import console, views
    from dinfer.coordinator.backends import open_backends
    from dinfer.dialects.files import read_model
    from dinfer.passes import Optimization
    from dinfer.planner import make_plan
    from dinfer.planner.explain import explain
    from dinfer.runtime.advisors import Advisors

    shapes, options = flags.parse_shapes(shape), flags.parse_options(option)
    optimization = Optimization(not no_optimize, fp16)
    graph = read_model(model, signature)
    with open_backends(graph, compute, options, remote or (), token_file) as backends:
        explained = explain(
            make_plan(
                graph,
                backends.choices.values(),
                Advisors(cache(backends.advisor), not no_fallback),
                stages,
                shapes,
                optimization,
            )
        )
    if as_json:
        console.print_json(explained)
    else:
        views.print_plan(explained, layers)
