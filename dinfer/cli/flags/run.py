"""The flags of `dinfer run`: those of Arm NN's ExecuteNetwork, the shared ones, and a few of its own."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli.flags import outputs as tensor_outputs
from dinfer.cli.flags import planning
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.flags.options import Command, OptionFlags
from dinfer.errors import UsageError
from dinfer.options.declaring import Section, declared
from dinfer.options.model import LoadOptions, MemoryOptions
from dinfer.options.server import ServeOptions

if TYPE_CHECKING:
    from dinfer.tools.run.settings import RunSettings

# Its --threads takes ExecuteNetwork's 0, and its --tolerance is also for comparing.
_OPTION_FLAGS = OptionFlags(
    *(declared(LoadOptions).keys() - {"threads", "tolerance"}),
    *declared(MemoryOptions),
    "remote",
    "ray",
    fp16={"flags": "--fp16 --fp16-turbo-mode"},
    ray=flags.RAY_IF_GIVEN,
)


@dataclass(frozen=True)
class RunFlags:
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="An .onnx or .tflite file, or hf://OWNER/REPO/FILE.", show_default=False
        ),
    ] = None
    model_path: Annotated[
        str | None, typer.Option("-m", "--model-path", metavar="MODEL", help="Another way to give MODEL.")
    ] = None

    data: tensor_flags.InputData = None
    input_name: tensor_flags.InputNames = None
    input_shape: tensor_flags.InputShapes = None
    quantize: tensor_flags.QuantizeInput = False
    scale: tensor_flags.Scale = None
    mean: tensor_flags.Mean = None
    std: tensor_flags.Std = None

    output_name: tensor_outputs.OutputNames = None
    write: tensor_outputs.OutputFiles = None
    dequantize: Annotated[
        bool, typer.Option("-l", "--dequantize-output", help="Print and write real values, not integers.")
    ] = False
    quiet: Annotated[bool, typer.Option("-N", "--do-not-print-output", help="Print no output's values.")] = (
        False
    )
    top: tensor_outputs.Top = None
    label_file: tensor_outputs.LabelFile = None

    iterations: Annotated[
        int | None,
        typer.Option(
            "-I", "--iterations", min=1, metavar="N", help="How many runs. [default: one for each input set]"
        ),
    ] = None
    at_once: Annotated[
        int,
        typer.Option(
            "-P",
            "--thread-pool-size",
            min=0,
            max=256,
            metavar="N",
            help="How many runs to have under way at once.",
        ),
    ] = 1
    threads: Annotated[
        int,
        typer.Option(
            "--threads",
            "--number-of-threads",
            min=0,
            metavar="N",
            help="Threads for each engine. 0 is all cores.",
        ),
    ] = 0
    threshold_ms: Annotated[
        float,
        typer.Option(
            "-r", "--threshold-time", min=0, metavar="MS", help="Fail if a run takes longer. 0 is no limit."
        ),
    ] = 0

    compare_files: Annotated[
        list[str] | None,
        typer.Option("-C", "--compare-output", metavar="FILE,FILE", help="Compare with files, as from -w."),
    ] = None
    compare_backends: Annotated[
        list[str] | None,
        typer.Option(
            "-B", "--compare-output-with-backend", metavar="A,B", help="Compare with these backends."
        ),
    ] = None
    compare_stock: Annotated[
        bool, typer.Option("-A", "--compare-with-tflite", help="Compare with LiteRT's own interpreter.")
    ] = False
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SHARE",
            help="How far floats may differ, as a share of the output's peak. [default: 1e-4]",
        ),
    ] = None
    tolerance_steps: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many steps quantized values may differ.")
    ] = 1

    print_layers: Annotated[
        bool, typer.Option("-p", "--print-intermediate-layers", help="Print what each layer computes.")
    ] = False
    write_layers: Annotated[
        bool,
        typer.Option(
            "-F",
            "--print-intermediate-layers-to-file",
            help="Write what each layer computes to NAME.layers.jsonl.",
        ),
    ] = False
    draw: Annotated[
        bool,
        typer.Option(
            "-v", "--visualize-optimized-model", help="Write the plan to NAME.dot, beside the model."
        ),
    ] = False
    json_profile: Annotated[
        bool, typer.Option("-e", "--event-based-profiling", help="Print a JSON profile.")
    ] = False
    network_details: Annotated[
        bool, typer.Option("--output-network-details", help="Add each layer's tensors to that profile.")
    ] = False
    profile: Annotated[bool, typer.Option("--profile", help="Print where the time went.")] = False
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None
    counters: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Read the backends' counters this often.")
    ] = None

    subgraph: Annotated[
        int | None,
        typer.Option(
            "-x", "--subgraph-number", min=0, metavar="N", help="Run this subgraph of a TFLite file."
        ),
    ] = None
    sample: planning.Samples = None
    token_file: flags.WorkerTokenFile = None
    as_json: flags.AsJson = False


@dataclass(frozen=True)
class _Idle:
    """A flag that scripts have and that does nothing here."""

    names: str
    why: str
    takes_value: bool = False


_FROM_THE_FILE = "the model's file tells that"
_NO_TUNING = "there is no OpenCL tuning or cache"
_OWN_PROFILER = "use --profile, --trace or --counters"
_IDLE = (
    _Idle("--enable-fast-math", "each engine picks its own kernels"),
    _Idle("-R --reuse-buffers", "buffers are always reused"),
    _Idle("--infer-output-shape", "shapes are always inferred"),
    _Idle("--parse-unsupported", "every operator is read, and goes to a backend that has it"),
    _Idle("--allow-expanded-dims", "dimensions of 1 are always allowed in files"),
    _Idle("--import-inputs-if-aligned", "inputs are copied only where an engine needs it"),
    _Idle("-f --model-format", _FROM_THE_FILE, True),
    _Idle("-y --input-type", _FROM_THE_FILE, True),
    _Idle("-z --output-type", _FROM_THE_FILE, True),
    _Idle("-b --dynamic-backends-path", "backends are Python packages", True),
    _Idle("-T --tflite-executor", "-c picks what runs the model", True),
    _Idle("-j --outgoing-capture-file", _OWN_PROFILER, True),
    _Idle("-k --incoming-capture-file", _OWN_PROFILER, True),
    _Idle("-u --counter-capture-period", _OWN_PROFILER, True),
    _Idle("--file-format", _OWN_PROFILER, True),
    _Idle("--tuning-level", _NO_TUNING, True),
    _Idle("--tuning-path", _NO_TUNING, True),
    _Idle("--MLGOTuningFilePath", _NO_TUNING, True),
    _Idle("--cached-network-filepath", _NO_TUNING, True),
    _Idle("--save-cached-network", _NO_TUNING),
    _Idle("-n --concurrent", "-P gives the number of runs at once"),
    _Idle("-a --enable-external-profiling", _OWN_PROFILER),
    _Idle("-g --file-only-external-profiling", _OWN_PROFILER),
    _Idle("--timeline-profiling", _OWN_PROFILER),
    _Idle("--output-network-details-only", "use `dinfer plan --json`"),
    _Idle("--serialize-to-armnn", "Arm NN's own format is not written"),
    _Idle("--bf16-turbo-mode", "there is only --fp16"),
)
_IDLE_BY_PARAMETER = {f"idle_{index}": flag for index, flag in enumerate(_IDLE)}


def add_to(command: Command) -> Command:
    """typer reads a command's flags from its signature."""
    idle = (
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if flag.takes_value else False,
            annotation=Annotated[
                (str | None) if flag.takes_value else bool, typer.Option(*flag.names.split(), hidden=True)
            ],
        )
        for name, flag in _IDLE_BY_PARAMETER.items()
    )
    own = inspect.signature(RunFlags).parameters.values()
    command.__signature__ = inspect.Signature([*own, *idle])  # type: ignore[attr-defined]
    return _OPTION_FLAGS.add_to(sample=Section.TUNING, token_file=Section.CLUSTER)(command)


def parse(given: Mapping[str, Any]) -> tuple[RunFlags, ServeOptions, list[str]]:
    """Its own flags that mean something, the options, and a notice for each of the other flags."""
    notices = [
        f"{flag.names.replace(' ', '/')} is ignored: {flag.why}."
        for name, flag in _IDLE_BY_PARAMETER.items()
        if given[name] not in (None, False)
    ]
    own = RunFlags(**{each.name: given[each.name] for each in fields(RunFlags)})
    options = replace(_OPTION_FLAGS.read(given), threads=own.threads or None, tolerance=own.tolerance)
    return own, options, notices


def run_settings(given: RunFlags, options: ServeOptions) -> "RunSettings":
    from dinfer.measure.verify.bounds import Bounds
    from dinfer.runtime.load_settings import LoadSettings
    from dinfer.tools.run.settings import RunSettings

    _check_usage(given, options)
    images = {"scale": given.scale, "mean": given.mean, "std": given.std}
    return RunSettings(
        model=given.model or given.model_path or "",
        signature=options.signature,
        subgraph=given.subgraph,
        plan_file=None if options.plan is None else Path(options.plan),
        load=LoadSettings.of(options),
        remote=list(options.remote),
        ray=options.ray,
        token_file=given.token_file,
        inputs=tensor_flags.parse_input_files(
            given.data, given.input_name, given.input_shape, given.quantize, **images
        ),
        samples=tensor_flags.parse_input_files(given.sample, None, None, False, **images)
        if given.sample
        else None,
        iterations=given.iterations,
        at_once=given.at_once,
        threshold_ms=given.threshold_ms,
        output_names=given.output_name,
        output_files=tensor_flags.split_list(given.write),
        dequantize=given.dequantize,
        top=given.top,
        label_file=given.label_file,
        compare_files=tensor_flags.split_list(given.compare_files),
        compare_backends=given.compare_backends,
        compare_stock=given.compare_stock,
        bounds=Bounds(given.tolerance, given.tolerance_steps),
        print_layers=given.print_layers,
        write_layers=given.write_layers,
        draw=given.draw,
        profile=given.profile,
        json_profile=given.json_profile,
        network_details=given.network_details,
        trace=given.trace,
        counter_period=given.counters,
    )


def _check_usage(given: RunFlags, options: ServeOptions) -> None:
    from dinfer.runtime.telemetry.counters import check_period

    if bool(given.model) == bool(given.model_path):
        raise UsageError("Give one model: `dinfer run MODEL`, or `dinfer run -m MODEL`.")
    if given.subgraph is not None and options.signature is not None:
        raise UsageError("-x and --signature each pick a subgraph; give one of them.")
    if math.isnan(given.threshold_ms):
        raise UsageError("-r takes a time in milliseconds, or 0 for none.")
    if given.counters is not None:
        check_period(given.counters)
    for name, entries in (("-d", given.data), ("-w", given.write), ("-C", given.compare_files)):
        if entries and not tensor_flags.split_list(entries):
            raise UsageError(f"{name} names no file.")
