from pathlib import Path
from typing import Annotated, Any

import typer

from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.flags.options import OptionFlags
from dinfer.errors import InputError, UsageError

_REFERENCE = "reference"
_FLAGS = OptionFlags(
    *("backends", "stages", "threads", "shapes", "signature", "options", "optimize", "remote", "ray"),
    backends={"help": "The backends to test.", "unset": "the format's engine"},
    ray=flags.RAY_IF_GIVEN,
)


@_FLAGS.add_to()
def verify(
    model: flags.ModelFile,
    against: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The backends to trust. [default: reference]")
    ] = None,
    data: tensor_flags.InputData = None,
    input_names: tensor_flags.InputNames = None,
    input_shapes: tensor_flags.InputShapes = None,
    quantize: tensor_flags.QuantizeInput = False,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The seed of the random inputs, if there is no -d.")
    ] = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="How far a float layer may differ, as a share of its peak. [default: 1e-4]"
        ),
    ] = None,
    tolerance_steps: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many steps a quantized layer may differ.")
    ] = 1,
    output_tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="How far the model's outputs may differ. [default: 1e-3, if it is not quantized]",
        ),
    ] = None,
    save_repro: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the first bad layer as a model, with its inputs."),
    ] = None,
    token_file: flags.WorkerTokenFile = None,
    as_json: flags.AsJson = False,
    **given: Any,
) -> None:
    """Compare two backends layer by layer, and find the first layer where they disagree."""
    from dinfer.cli import console
    from dinfer.cli.views import verify as verify_views
    from dinfer.ir.dialects.files import read_model
    from dinfer.measure.verify import repro
    from dinfer.measure.verify.bounds import Bounds
    from dinfer.measure.verify.compare import check_sides_differ, compare, first_valid
    from dinfer.measure.verify.random_inputs import random_inputs
    from dinfer.measure.verify.sides import make_sides
    from dinfer.runtime.load_settings import LoadSettings
    from dinfer.serving.runner import open_runner

    bounds = Bounds(tolerance, tolerance_steps, output_tolerance)
    options = _FLAGS.read(given)
    shapes = {name: tuple(shape) for name, shape in (options.shapes or {}).items()}
    if save_repro is not None:
        repro.check_is_free(save_repro)
    graph = read_model(model, options.signature)
    sets = tensor_flags.input_sets(
        graph.input_infos,
        data=data,
        names=input_names,
        shapes=input_shapes,
        quantize=quantize,
        scale=scale,
        mean=mean,
        std=std,
        typical=shapes,
        aliases=graph.input_aliases,
    )
    if len(sets) > 1:
        raise UsageError(f"verify takes one set of inputs, but -d gives {len(sets)}.")
    if input_shapes:
        shapes |= {name: array.shape for name, array in sets[0].items()}
    candidates = sets if data else random_inputs(graph, shapes, seed)

    with (
        open_runner(options.remote, options.ray, token_file) as runner,
        verify_views.progress_bar() as progress,
    ):
        compute, against = options.backends or runner.default_backends(graph), against or [_REFERENCE]
        settings = LoadSettings.of(options, backends=compute, shapes=shapes)
        tested, trusted = make_sides(graph, Path(model).stem, runner.load, settings, against)
        runner.check_remotes_are_used(tested.settings.backends)
        check_sides_differ(tested, trusted)
        try:
            inputs, expected = first_valid(graph, candidates, trusted)
        except InputError as error:
            advice = "" if data else " They are random; give real ones with -d, or shapes with --shape."
            raise InputError(f"{error}{advice}") from error
        report = compare(graph, inputs, expected, tested, trusted, bounds, progress)

    command = None
    if save_repro is not None and report.evidence is not None:
        repeated = {
            "-c": [",".join(compute)],
            "--against": [",".join(against)],
            "-O": [f"{key}={value}" for key, value in (options.options or {}).items()],
            "--remote": options.remote,
            "--threads": options.threads and [options.threads],
            "--tolerance": tolerance is not None and [tolerance],
            "--tolerance-steps": tolerance_steps != 1 and [tolerance_steps],
        }
        words = [
            word for flag, values in repeated.items() for value in values or () for word in (flag, value)
        ]
        command = repro.save_repro(save_repro, report.evidence, list(map(str, words)))
    source = {"seed": None if data else seed, "shapes": {name: list(a.shape) for name, a in inputs.items()}}
    if as_json:
        saved = command and {"folder": str(save_repro), "command": command}
        console.print_json({**report.as_json(), "inputs": source, "repro": saved})
    else:
        verify_views.print_report(report, source, save_repro, command)
    raise typer.Exit(report.problem is not None)
