"""Finds a model's inputs and outputs, by name or in a server's metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.errors import InputError, UsageError, listing
from dinfer.ir.graph import TensorInfo
from dinfer.runtime.wire.datatypes import DTYPES
from dinfer.runtime.wire.properties import with_properties


def pick_tensors(
    kind: str, tensors: Sequence[TensorInfo], names: Sequence[str] | None, aliases: Mapping[str, str]
) -> list[TensorInfo]:
    """The inputs or outputs that a flag names, or all of them."""
    own = {info.name: info for info in tensors}
    known = {alias: own[name] for alias, name in aliases.items() if name in own} | own
    picked: dict[str, TensorInfo] = {}
    for entry in names or ():
        parts = filter(None, map(str.strip, entry.split(",")))
        for name in [entry] if entry in known else parts:  # a name may have a comma in it
            if name not in known:
                verb = "takes" if kind == "input" else "gives"
                raise InputError(f"The model has no {kind} {name!r}; it {verb} {listing(own)}.")
            if known[name].name in picked:
                raise UsageError(f"The {kind} {name!r} is named twice.")
            picked[known[name].name] = known[name]
    return list((picked or own).values())


def served_tensors(metadata: Mapping[str, Any]) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs and outputs in a server's metadata. Only dinfer tells how the inputs are to be prepared."""

    def info(tensor: Mapping[str, Any]) -> TensorInfo:
        shape = tuple(None if size < 0 else size for size in tensor["shape"])
        return TensorInfo(tensor["name"], DTYPES.get(tensor["datatype"]), shape)

    inputs = [with_properties(info(tensor), metadata.get("properties", {})) for tensor in metadata["inputs"]]
    return inputs, list(map(info, metadata["outputs"]))
