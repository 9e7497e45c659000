from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli.flags import outputs as tensor_outputs
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.errors import Error, UsageError, listing

if TYPE_CHECKING:
    from dinfer.ir.graph import Array
    from dinfer.tools.tensors.outputs import Tops


def infer(
    name: Annotated[str, typer.Argument(help="The model's name on the server.", show_default=False)],
    url: flags.Url = flags.DEFAULT_URL,
    data: tensor_flags.InputData = None,
    input_name: tensor_flags.InputNames = None,
    input_shape: tensor_flags.InputShapes = None,
    quantize: tensor_flags.QuantizeInput = False,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    output_name: tensor_outputs.OutputNames = None,
    write: tensor_outputs.OutputFiles = None,
    top: tensor_outputs.Top = None,
    label_file: tensor_outputs.LabelFile = None,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The request's deadline.")] = 60,
    version: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The model's version. [default: the newest]")
    ] = None,
    sequence: Annotated[
        str | None, typer.Option(metavar="ID", help="Continue this sequence: a number or a name.")
    ] = None,
    sequence_start: Annotated[bool, typer.Option("--sequence-start", help="Start that sequence.")] = False,
    sequence_end: Annotated[
        bool, typer.Option("--sequence-end", help="End that sequence with this request.")
    ] = False,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    as_json: flags.AsJson = False,
) -> None:
    """Send one request to a server."""
    from dinfer.ir.tensorfiles import check_writable, write_tensors
    from dinfer.ir.tensorfiles.labels import read_labels
    from dinfer.runtime.wire.properties import gives_many_answers
    from dinfer.tools.tensors.outputs import DEFAULT_TOP, OutputFileList, top_classes
    from dinfer.tools.tensors.selection import pick_tensors, served_tensors

    if sequence is None and (sequence_start or sequence_end):
        raise UsageError("--sequence-start and --sequence-end need --sequence.")
    labels = [read_labels(label_file)] if label_file else []
    with flags.connect(url, token_file, tls, tls_cert, tls_key, tls_ca) as client:
        metadata = client.metadata(name, version=version, timeout=timeout)
        inputs, outputs = served_tensors(metadata)
        if not data and not all(info.optional for info in inputs):
            raise UsageError("-d needs one file for each input, but has none.")
        outputs = pick_tensors("output", outputs, output_name, {})
        files = OutputFileList("-w", tensor_flags.split_list(write), outputs)
        check_writable(files.paths)
        sets = tensor_flags.input_sets(inputs, data, input_name, input_shape, quantize, scale, mean, std)
        if len(sets) > 1 or len(files.paths) > len(outputs):
            raise UsageError("There is one request, so -d takes one set of inputs and -w one of outputs.")
        step = int(sequence) if sequence and sequence.isascii() and sequence.isdigit() else sequence
        options: dict[str, Any] = {
            "version": version,
            "outputs": [info.name for info in outputs],
            "timeout": timeout,
            "sequence": step,
            "sequence_start": sequence_start,
            "sequence_end": sequence_end,
        }
        is_decoupled = gives_many_answers(metadata)
        if is_decoupled and files.paths:
            raise UsageError(f"-w writes one answer, but {name!r} gives any number; use --json.")
        for results in (
            client.stream(name, sets[0], **options)
            if is_decoupled
            else [client.infer(name, sets[0], **options)]
        ):
            if files.paths and (absent := [info.name for info in outputs if info.name not in results]):
                raise Error(f"The answer lacks {listing(absent)}, so -w has nothing to write for it.")
            tops = top_classes(results, top or DEFAULT_TOP, labels, bool(labels)) if top or labels else {}
            write_tensors(files.filled(0, results))
            _print(results, tops, as_json)


def _print(results: "Mapping[str, Array]", tops: "Tops", as_json: bool) -> None:
    import numpy as np

    from dinfer.cli import console
    from dinfer.cli.views.outputs import print_top
    from dinfer.ir.graph import format_shape
    from dinfer.ir.tensorfiles.json_files import as_json as tensor_as_json

    if as_json:
        described = [
            tensor_as_json(output, array) | ({"top": tops[output]} if output in tops else {})
            for output, array in results.items()
        ]
        console.print_json({"outputs": described}, one_line=True)
        return
    for output, array in results.items():
        if output in tops:
            print_top(output, tops[output])
        else:
            console.print_line(f"{output}: {array.dtype} {format_shape(array.shape)}")
            print(np.array2string(array, max_line_width=110), flush=True)
