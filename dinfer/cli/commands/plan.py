from pathlib import Path
from typing import Annotated

import typer

from dinfer.cli.flags import planning
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.errors import UsageError
from dinfer.formatting import parse_size


def plan(
    model: flags.ModelFile,
    compute: flags.Compute = None,
    stages: flags.Stages = None,
    shape: flags.Shapes = None,
    signature: flags.SignatureName = None,
    option: flags.BackendOptions = None,
    no_optimize: flags.NoOptimize = False,
    fp16: flags.Fp16 = False,
    pin: planning.Pins = None,
    keep_slivers: planning.KeepSlivers = False,
    max_partitions: planning.MaxPartitions = None,
    goal: planning.Goal = None,
    tune_seconds: planning.TuneSeconds = 20,
    sample: planning.Samples = None,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    tolerance: planning.Tolerance = None,
    worker_memory: planning.WorkerMemory = None,
    plan_file: planning.PlanFile = None,
    replicas: planning.Replicas = None,
    threads: flags.Threads = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the plan, for --plan.")] = None,
    remote: flags.Remote = None,
    token_file: flags.WorkerTokenFile = None,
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
    """Show where each layer of a model goes and why, and how fast it should be served."""
    from dinfer.cli import console
    from dinfer.cli.views import plans as views
    from dinfer.cli.views.findings import print_findings
    from dinfer.compiler.passes import Optimization
    from dinfer.compiler.planner.explain import explain
    from dinfer.compiler.planner.saved import SavedPlan, model_sha256
    from dinfer.compiler.planner.settings import Constraints, Tuning
    from dinfer.ir.dialects import get_dialect
    from dinfer.ir.dialects.files import read_signatures
    from dinfer.ir.tensorfiles import check_writable
    from dinfer.loading import pick_graph
    from dinfer.runtime.load_settings import LoadSettings, replica_range
    from dinfer.serving.coordinator.runner import open_planner
    from dinfer.tools.pictures import plan_to_dot, plan_to_html

    if visualize and dot is None:
        dot = Path(f"{Path(model).stem}.dot")
    written = [path for path in (html, dot, out) if path is not None]
    if models := [path for path in written if path.suffix.lower() in (".onnx", ".tflite")]:
        raise UsageError(f"That would overwrite a model at {models[0]}; name an .html, .dot or .json file.")
    check_writable(written)
    settings = LoadSettings(
        backends=compute,
        options=flags.parse_options(option),
        stages=stages,
        threads=threads,
        **replica_range(planning.parse_replicas(replicas)),
        shapes=flags.parse_shapes(shape),
        optimization=Optimization(not no_optimize, fp16),
        fallback=not no_fallback,
        constraints=Constraints(
            pins=planning.parse_pins(pin),
            keep_slivers=keep_slivers,
            max_partitions=max_partitions,
            worker_memory=None if worker_memory is None else parse_size(worker_memory),
        ),
        tuning=Tuning(
            goal=goal,
            seconds=tune_seconds,
            samples=planning.read_samples(model, signature, sample, shape, scale, mean, std),
            tolerance=tolerance,
        ),
    )
    graphs = read_signatures(model)
    graph, settings = pick_graph(model, graphs, signature, settings, plan_file)
    graph, _ = get_dialect(graph.dialect).scores_as_tensors(graph)
    with console.showing_progress("dinfer.measure.tuning"), open_planner(remote, token_file) as planner:
        planner.check_remotes_are_used(settings.backends)
        planned = planner.plan_to_serve(graph, settings)
    if out is not None:
        saved = SavedPlan.of(
            planned,
            model_sha256=model_sha256(graphs.values()),
            signature=settings.saved.signature if settings.saved else signature,
            optimize=settings.optimization.enabled,
            fp16=settings.optimization.fp16,
            shapes=settings.shapes,
        )
        _write(out, saved.to_json())
    if html is not None:
        _write(html, plan_to_html(planned, Path(model).name))
    if dot is not None:
        _write(dot, plan_to_dot(planned))
    if as_json:
        console.print_json(explain(planned))
        return
    views.print_plan(explained := explain(planned), layers)
    print_findings(explained)
    if planned.findings is None and planned.stages and tune_seconds and plan_file is None:
        console.print_line()
        console.print_line("It might take long to run, so nothing is predicted; --goal measures it.")
    if written:
        console.print_line()
        console.print_line(f"Wrote {' and '.join(map(str, written))}.")


def _write(path: Path, text: str) -> None:
    from dinfer.ir.tensorfiles import replace_files

    replace_files({path: lambda file: file.write(text.encode())})
