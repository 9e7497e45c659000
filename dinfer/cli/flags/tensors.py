"""The flags of the commands that take tensor files, and the inputs that they add up to."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from dinfer.cli.flags.shared import split_commas
from dinfer.errors import UsageError

if TYPE_CHECKING:
    from dinfer.ir.graph import Array, Shape, TensorInfo
    from dinfer.ir.tensorfiles import Normalization
    from dinfer.tools.tensors.inputs import InputFiles

InputNames = Annotated[
    list[str] | None,
    typer.Option(
        "-i",
        "--input-name",
        metavar="A,B",
        help="The input that each file is for. [default: the model's order]",
    ),
]
InputData = Annotated[
    list[str] | None,
    typer.Option(
        "-d",
        "--input-tensor-data",
        metavar="FILE,FILE",
        help="A file for each input: text, .npy, .npz, .pb, .json, .bin or an image.",
    ),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("-s", "--input-tensor-shape", metavar="1,128:1,4", help="The inputs' shapes, in order."),
]
QuantizeInput = Annotated[
    bool, typer.Option("-q", "--quantize-input", help="Files hold real values, to be quantized.")
]
Scale = Annotated[
    str | None,
    typer.Option(
        "--scale",
        metavar="X",
        help="An image becomes (pixel × scale - mean) / std. Fractions such as 1/255 work. "
        "[default: as the model states]",
    ),
]
Mean = Annotated[
    str | None,
    typer.Option("--mean", metavar="X|R,G,B", help="The mean that is subtracted from an image's pixels."),
]
Std = Annotated[
    str | None,
    typer.Option("--std", metavar="X|R,G,B", help="The standard deviation that divides an image's pixels."),
]


def input_sets(
    inputs: Sequence["TensorInfo"],
    data: list[str] | None = None,
    names: list[str] | None = None,
    shapes: list[str] | None = None,
    quantize: bool = False,
    scale: str | None = None,
    mean: str | None = None,
    std: str | None = None,
    *,
    typical: Mapping[str, Sequence[int]] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> list[dict[str, "Array"]]:
    """Parses the flags above, which are the arguments up to `std`, and reads their files."""
    return parse_input_files(data, names, shapes, quantize, scale, mean, std).read(inputs, typical, aliases)


def parse_input_files(
    data: list[str] | None,
    names: list[str] | None = None,
    shapes: list[str] | None = None,
    quantize: bool = False,
    scale: str | None = None,
    mean: str | None = None,
    std: str | None = None,
) -> "InputFiles":
    from dinfer.tools.tensors.inputs import InputFiles

    normalization = _normalization(scale, mean, std)
    return InputFiles(split_list(data), names or (), _parse_shapes(shapes), quantize, normalization)


def split_list(entries: list[str] | None) -> list[str]:
    """As ExecuteNetwork, which allows spaces around the commas."""
    return [part.strip() for part in split_commas(entries) if part.strip()]


def _parse_shapes(entries: list[str] | None) -> list["Shape"]:
    shapes = [shape for entry in entries or () for shape in entry.split(":")]
    for shape in shapes:
        if not re.fullmatch(r"\s*(?:[0-9]{1,18}\s*(?:[,x]\s*[0-9]{1,18}\s*){0,31})?", shape):
            raise UsageError(f"-s takes shapes such as 1,128:1,4, not {shape!r}.")
    return [tuple(map(int, re.findall("[0-9]+", shape))) for shape in shapes]


def _normalization(scale: str | None, mean: str | None, std: str | None) -> "Normalization | None":
    from dinfer.ir.tensorfiles import Normalization

    given = {"scale": scale, "mean": mean, "std": std}
    numbers = {name: _parse_numbers(name, text) for name, text in given.items() if text is not None}
    if 0 in numbers.get("std", ()):
        raise UsageError("--std must not be 0.")
    return Normalization(**numbers) if numbers else None


def _parse_numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        ratios = [part.partition("/") for part in text.split(",")]
        numbers = tuple(float(above) / float(below if bar else 1) for above, bar, below in ratios)
        if all(map(math.isfinite, numbers)):
            return numbers
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(f"--{flag} takes a number such as 0.5 or 1/255, or one for each channel, not {text!r}.")
