"""The flags of the commands that take tensor files, and the inputs that they add up to."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinfer.cli.flags.shared import split_commas
from dinfer.errors import InputError, UsageError, listing

if TYPE_CHECKING:
    from dinfer.ir.graph import Array, Shape, TensorInfo
    from dinfer.ir.tensorfiles import Normalization

InputNames = Annotated[
    list[str] | None,
    typer.Option("-i", "--input-name", metavar="A,B", help="The files' inputs. [default: the model's order]"),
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
        help="Images give (pixel × scale - mean) / std. 1/255 is allowed. [default: as the model states]",
    ),
]
Mean = Annotated[str | None, typer.Option("--mean", metavar="X|R,G,B", help="For images; see --scale.")]
Std = Annotated[str | None, typer.Option("--std", metavar="X|R,G,B", help="For images; see --scale.")]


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
    typical: Mapping[str, "Shape"] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> list[dict[str, "Array"]]:
    """One or more sets of arrays, by the inputs' own names. With no files, one set of zeros.

    The arguments up to `std` are the flags above as they came. `typical` is what --shape gave, and
    `aliases` are a graph's other names for its inputs.
    """
    from dinfer.ir.tensorfiles import Reading, read_input_sets, zero_inputs

    aliases = aliases or {}
    typical = {aliases.get(name, name): shape for name, shape in (typical or {}).items()}
    ordered = shaped_inputs(inputs, names, shapes, aliases)
    reading = Reading(quantize, _normalization(scale, mean, std))
    if paths := split_list(data):
        return read_input_sets(paths, ordered, reading, typical, aliases, order_is_given=bool(names))
    if reading.normalization is not None:
        raise UsageError("--scale, --mean and --std apply to images, and -d gives none.")
    return [zero_inputs(ordered, typical)]


def shaped_inputs(
    inputs: Sequence["TensorInfo"],
    names: list[str] | None,
    shapes: list[str] | None,
    aliases: Mapping[str, str],
) -> list["TensorInfo"]:
    """In the order of -i, with the shapes of -s."""
    from dinfer.ir.graph import format_shape

    ordered = pick_tensors("input", inputs, names, aliases)
    if missing := [info.name for info in inputs if info not in ordered and not info.optional]:
        raise UsageError(f"-i must name every input, but lacks {listing(missing)}.")
    if not (sizes := _parse_shapes(shapes)):
        return ordered
    if len(sizes) != len(ordered) and not names:
        ordered = [info for info in ordered if not info.optional]
    if len(sizes) != len(ordered):
        raise UsageError(
            f"-s needs one shape for each input ({listing(info.name for info in ordered)}), "
            f"with colons between them, but has {len(sizes)}."
        )
    for info, shape in zip(ordered, sizes, strict=True):
        if not info.admits(shape):
            raise UsageError(
                f"-s gives {format_shape(shape)} for {info.name!r}, which is {format_shape(info.shape)}."
            )
    return [replace(info, shape=shape) for info, shape in zip(ordered, sizes, strict=True)]


def pick_tensors(
    kind: str, tensors: Sequence["TensorInfo"], names: list[str] | None, aliases: Mapping[str, str]
) -> list["TensorInfo"]:
    """The inputs or outputs that a flag names, or all of them."""
    own = {info.name: info for info in tensors}
    known = {alias: own[name] for alias, name in aliases.items() if name in own} | own
    picked: dict[str, TensorInfo] = {}
    for entry in names or ():
        for name in [entry] if entry in known else split_list([entry]):  # a name may have a comma in it
            if name not in known:
                verb = "takes" if kind == "input" else "gives"
                raise InputError(f"The model has no {kind} {name!r}; it {verb} {listing(own)}.")
            if known[name].name in picked:
                raise UsageError(f"The {kind} {name!r} is named twice.")
            picked[known[name].name] = known[name]
    return list((picked or own).values())


def served_tensors(metadata: Mapping[str, Any]) -> tuple[list["TensorInfo"], list["TensorInfo"]]:
    """The inputs and outputs in a server's metadata. Only dinfer tells how the inputs are to be prepared."""
    from dinfer.ir.graph import TensorInfo
    from dinfer.runtime.wire.datatypes import DTYPES
    from dinfer.runtime.wire.properties import with_properties

    def info(tensor: Mapping[str, Any]) -> TensorInfo:
        shape = tuple(None if size < 0 else size for size in tensor["shape"])
        return TensorInfo(tensor["name"], DTYPES.get(tensor["datatype"]), shape)

    inputs = [with_properties(info(tensor), metadata.get("properties", {})) for tensor in metadata["inputs"]]
    return inputs, list(map(info, metadata["outputs"]))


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
