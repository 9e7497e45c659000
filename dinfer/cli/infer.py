import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli import options as flags
from dinfer.errors import UsageError, listing

if TYPE_CHECKING:
    from dinfer.graph import Array


def infer(
    name: Annotated[str, typer.Argument(help="The model's name on the server.", show_default=False)],
    url: flags.Url = flags.DEFAULT_URL,
    data: Annotated[
        list[str] | None,
        typer.Option("-d", "--input-tensor-data", metavar="A.npy,B.npy", help="One file for each input."),
    ] = None,
    input_name: Annotated[
        list[str] | None,
        typer.Option(
            "-i", "--input-name", metavar="A,B", help="The files' inputs. [default: the model's order]"
        ),
    ] = None,
    output_name: Annotated[
        list[str] | None,
        typer.Option("-o", "--output-name", metavar="A,B", help="Outputs to get. [default: all]"),
    ] = None,
    write: Annotated[
        list[str] | None,
        typer.Option(
            "-w", "--write-outputs-to-file", metavar="A.npy,B.npy", help="One file for each output."
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The request's deadline.")] = 60,
    as_json: flags.AsJson = False,
) -> None:
    """Send one request to a server."""
    import numpy as np

    from dinfer.cli import console
    from dinfer.client import Client
    from dinfer.graph import format_shape
    from dinfer.tensorfiles import read_tensor, write_tensors

    sources, targets = ([Path(file) for file in flags.split_commas(files)] for files in (data, write))
    if wrong := [str(path) for path in targets if path.suffix != ".npy" or targets.count(path) > 1]:
        raise UsageError(f"-w takes a different .npy file for each output, not {listing(wrong)}.")
    arrays = list(map(read_tensor, sources))
    with Client(url) as client:
        metadata = client.metadata(name, timeout=timeout)
        inputs = flags.split_commas(input_name) or [tensor["name"] for tensor in metadata["inputs"]]
        outputs = flags.split_commas(output_name) or [tensor["name"] for tensor in metadata["outputs"]]
        _check_one_each("-d", sources, "input", inputs)
        if targets:
            _check_one_each("-w", targets, "output", outputs)
        results = client.infer(name, dict(zip(inputs, arrays, strict=True)), outputs=outputs, timeout=timeout)
    write_tensors(dict(zip(targets, results.values(), strict=False)))
    if as_json:
        console.print_json({"outputs": [_as_json(*entry) for entry in results.items()]}, one_line=True)
        return
    for output, array in results.items():
        console.print_line(f"{output}: {array.dtype} {format_shape(array.shape)}")
        print(np.array2string(array, max_line_width=110))


def _check_one_each(flag: str, files: list[Path], kind: str, names: list[str]) -> None:
    if len(files) != len(names) or len(set(names)) != len(names):
        raise UsageError(f"{flag} needs one file for each {kind} ({listing(names)}), but has {len(files)}.")


def _as_json(name: str, array: "Array") -> dict[str, Any]:
    """As the protocol's own JSON form. JSON has no number for NaN or infinity, so those are strings."""
    from dinfer.wire.datatypes import DATATYPES

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    data = list(map(plain, array.ravel().tolist()))
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape), "data": data}
