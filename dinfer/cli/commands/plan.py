from pathlib import Path
from typing import Annotated, Any

import typer

from dinfer.cli.flags import planning
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.errors import UsageError
from dinfer.options.declaring import Section, declared
from dinfer.options.model import GenerationOptions, LoadOptions, MemoryOptions

_FLAGS = OptionFlags(
    *declared(LoadOptions),
    *declared(MemoryOptions),
    *declared(GenerationOptions),
    "replicas",
    "remote",
    "gateways",
)


@_FLAGS.add_to(**planning.SAMPLE_SECTIONS, token_file=Section.CLUSTER)
def plan(
    model: flags.ModelFile,
    sample: planning.Samples = None,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the plan, for --plan.")] = None,
    token_file: flags.WorkerTokenFile = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan as a page that needs no network.")
    ] = None,
    dot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan for Graphviz.")] = None,
    visualize: Annotated[
        bool,
        typer.Option("-v", "--visualize", help="Write the plan for Graphviz to NAME.dot in this folder."),
    ] = False,
    as_json: flags.AsJson = False,
    **given: Any,
) -> None:
    """Show where each layer of a model goes and why, and how fast it should be served."""
    from dinfer.cli import console
    from dinfer.cli.views import plans as views
    from dinfer.cli.views.findings import print_findings
    from dinfer.compiler.planner.explain import explain
    from dinfer.compiler.planner.saved import SavedPlan, model_sha256
    from dinfer.ir.dialects import get_dialect
    from dinfer.ir.dialects.files import read_signatures
    from dinfer.ir.tensorfiles import check_writable
    from dinfer.loading import pick_graph
    from dinfer.runtime.load_settings import LoadSettings
    from dinfer.serving.generation.exports import model_in
    from dinfer.serving.generation.reading import read_decoder
    from dinfer.serving.runner import open_planner
    from dinfer.tools.pictures import plan_to_dot, plan_to_html

    options = _FLAGS.read(given)
    if visualize and dot is None:
        dot = Path(f"{Path(model).stem}.dot")
    written = [path for path in (html, dot, out) if path is not None]
    if models := [path for path in written if path.suffix.lower() in (".onnx", ".tflite")]:
        raise UsageError(f"That would overwrite a model at {models[0]}; name an .html, .dot or .json file.")
    check_writable(written)
    model = str(model_in(model)) if options.generate else model
    samples = planning.read_samples(model, options, sample, scale, mean, std)
    settings = LoadSettings.of(options, samples=samples)
    graphs = read_signatures(model)
    graph, settings = pick_graph(model, graphs, options.signature, settings, options.plan)
    if options.generate:
        graph, _ = read_decoder(model, graph, options)
    graph, _ = get_dialect(graph.dialect).scores_as_tensors(graph)
    with (
        console.showing_progress("dinfer.measure.tuning"),
        open_planner(options.remote, token_file) as planner,
    ):
        planner.check_remotes_are_used(settings.backends)
        planned = planner.plan_to_serve(graph, settings)
    if out is not None:
        saved = SavedPlan.of(
            planned,
            model_sha256=model_sha256(graphs.values()),
            signature=settings.saved.signature if settings.saved else options.signature,
            optimize=settings.optimization.enabled,
            fp16=settings.optimization.fp16,
            shapes=settings.shapes or {},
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
    may_predict = options.tune_seconds and options.plan is None and not options.generate
    if planned.findings is None and planned.stages and may_predict:
        console.print_line()
        console.print_line(
            "The model might be slow to time, so nothing is predicted; --goal times it anyway."
        )
    if written:
        console.print_line()
        console.print_line(f"Wrote {' and '.join(map(str, written))}.")


def _write(path: Path, text: str) -> None:
    from dinfer.ir.tensorfiles import replace_files

    replace_files({path: lambda file: file.write(text.encode())})
