"""From a list of files to sets of a model's inputs."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dinfer.errors import InputError, UsageError, listing
from dinfer.ir.graph import Array, Shape, TensorInfo
from dinfer.ir.tensorfiles.reading import ReadOptions, TensorFile
from dinfer.ir.tensorfiles.shapes import describe
from dinfer.ir.tensorfiles.values import MAX_BYTES

_log = logging.getLogger(__name__)


def read_input_sets(
    paths: Sequence[str],
    inputs: Sequence[TensorInfo],
    options: ReadOptions,
    typical: Mapping[str, Shape],
    aliases: Mapping[str, str],
    order_is_given: bool = False,
) -> list[dict[str, Array]]:
    """With n inputs the files form sets of n. A file that names several tensors is a set by itself.

    Optional inputs are left out unless they are named, or the files are enough for them in every set.
    """
    files = [TensorFile(path) for path in paths]
    if options.normalization is not None and all(file.format != "image" for file in files):
        raise UsageError("--scale, --mean and --std apply to images, and no input is one.")
    names = [info.name for info in inputs]
    if all(len(file.names) > 1 for file in files):
        return [_whole_set(file, inputs, options, typical, aliases) for file in files]
    if inputs and len(files) % len(inputs) and not order_is_given:
        inputs = [info for info in inputs if not info.optional] or inputs
    if not inputs or len(files) % len(inputs):
        raise UsageError(f"-d needs one file for each input ({listing(names)}), but has {len(files)}.")
    sets: list[dict[str, Array]] = [{} for _ in files[:: len(inputs)]]
    for index, file in enumerate(files):
        info = inputs[index % len(inputs)]
        held = {aliases.get(name, name): name for name in file.names}
        if not order_is_given and len(held) == 1 and held.keys() <= set(names) - {info.name}:
            raise UsageError(
                f"{file.label} holds {listing(held)} but stands in the place of {info.name!r}. "
                f"The model's order is {listing(names)}; -i gives another."
            )
        array = file.read(info, options, typical.get(info.name), held.get(info.name))
        sets[index // len(inputs)][info.name] = array
    for notice in dict.fromkeys(file.notice for file in files if file.notice):
        _log.warning("%s.", notice)
    return sets


def zero_inputs(inputs: Sequence[TensorInfo], typical: Mapping[str, Shape]) -> dict[str, Array]:
    """Stored zeros, and empty strings. A free size with no typical one is 1. Optional inputs get none."""
    arrays = {}
    for info in (each for each in inputs if not each.optional):
        if info.dtype is None:
            raise InputError(f"The input {info.name!r} is not a tensor, so only Python can give it a value.")
        ones = tuple(dim if isinstance(dim, int) else 1 for dim in info.shape or ())
        shape = info.static_shape or typical.get(info.name, ones)
        if math.prod(shape) * info.dtype.itemsize > MAX_BYTES:
            raise InputError(f"The input {describe(info)} would be over the limit of 2 GiB.")
        arrays[info.name] = np.full(shape, b"" if info.dtype.hasobject else 0, info.dtype)
    return arrays


def _whole_set(
    file: TensorFile,
    inputs: Sequence[TensorInfo],
    options: ReadOptions,
    typical: Mapping[str, Shape],
    aliases: Mapping[str, str],
) -> dict[str, Array]:
    held = {aliases.get(name, name): name for name in file.names}
    if list(held) == [f"arr_{index}" for index in range(len(inputs))]:  # numpy.savez with no names
        held = {info.name: name for info, name in zip(inputs, file.names, strict=True)}
    inputs = [info for info in inputs if info.name in held or not info.optional]
    arrays = {
        info.name: file.read(info, options, typical.get(info.name), held.get(info.name)) for info in inputs
    }
    if unused := [name for name in file.names if name not in {held[tensor] for tensor in arrays}]:
        _log.warning("%s: the model has no use for %s.", file.label, listing(unused))
    return arrays
