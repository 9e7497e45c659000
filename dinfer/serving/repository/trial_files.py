"""Reads what a version is tried on: its config's `model_warmup`, and the `checks` of its dinfer.yaml."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dinfer import timers
from dinfer.errors import InputError, ModelError
from dinfer.ir.graph import STRING, Array
from dinfer.ir.tensorfiles import TensorFile
from dinfer.runtime.wire.datatypes import CONFIG_TYPES
from dinfer.runtime.wire.generated.inference_pb2 import DataType, ModelConfig, ModelWarmup
from dinfer.serving.gateway.trials.checks import Check
from dinfer.serving.gateway.trials.made_up import random_values
from dinfer.serving.gateway.trials.version import Sample, Trials
from dinfer.serving.repository.entries import Configuration, Version
from dinfer.serving.repository.fields import within
from dinfer.serving.repository.raw_files import read_raw

_DTYPES = {DataType.Value(name): dtype for dtype, name in CONFIG_TYPES.items()}
_MOST_BYTES = 1 << 30
_STRING_BYTES = 1024  # a request may hold 2**20 of them


def warm_up_files(config: ModelConfig) -> Iterator[str]:
    """By their paths in the model's folder. Raises a ValueError for one that is not in it."""
    inputs = (each for sample in config.model_warmup for each in sample.inputs.values())
    return (_warm_up_file(each) for each in inputs if each.HasField("input_data_file"))


def read_trials(configuration: Configuration, version: Version) -> Trials:
    folder = configuration.folder
    own = folder / version.number
    has_own = isinstance(version.source, Path) and version.source.is_relative_to(own)
    homes = [own, folder] if has_own else [folder]
    usual = configuration.load.get("tolerance")  # which allows a backend to be that far off
    checks = [
        Check(_open(inputs, homes), _open(outputs, homes), usual if tolerance is None else tolerance)
        for inputs, outputs, tolerance in configuration.checks
    ]
    return Trials(_samples(configuration), checks, timers.SCRIPT_TRIAL.seconds)


def _open(name: str, homes: Sequence[Path]) -> TensorFile:
    path = next((home / name for home in homes if os.path.lexists(home / name)), homes[-1] / name)
    label = str(path.relative_to(homes[-1]))
    if not os.path.isfile(path):
        raise ModelError(f"The check file {label} is missing, or is not a regular file.")
    try:
        file = TensorFile(path)
    except InputError:  # it may quote the file
        raise ModelError(f"The check file {label} cannot be read; `dinfer run -d` would say why.") from None
    file.label = label
    return file


def _samples(configuration: Configuration) -> list[Sample]:
    """A state is left out, since a run starts from its initial one. Triton skips a batch of 0."""
    states = {each.input for each in configuration.listing.states} if configuration.listing else set()
    samples, room = [], _MOST_BYTES
    for each in (each for each in configuration.stated.model_warmup if each.batch_size):
        what, inputs = f"The model_warmup {each.name[:200]!r}", {}
        for name in sorted(each.inputs.keys() - states):
            given = each.inputs[name]
            dtype = _DTYPES.get(given.data_type)
            if dtype is None or min(given.dims, default=0) < 0 or not given.WhichOneof("input_data_type"):
                raise ModelError(
                    f"{what} must give {name[:200]!r} a data_type, dims with no -1, "
                    "and zero_data, random_data or an input_data_file."
                )
            size = _STRING_BYTES if dtype == STRING else dtype.itemsize
            if (room := room - each.batch_size * math.prod(n or 1 for n in given.dims) * size) < 0:
                raise ModelError(f"{what} takes the inputs over the limit of 1 GiB, or of 2**20 strings.")
            inputs[name] = _values(given, configuration.folder)
        has_files = any(given.input_data_file for given in each.inputs.values())
        samples.append(Sample(each.name, inputs, each.batch_size, each.count or 1, has_files))
    return samples


def _values(given: ModelWarmup.Input, folder: Path) -> Array:
    """As in Triton, random strings are empty. Its random bytes would be NaN and indices out of range."""
    dtype, shape = _DTYPES[given.data_type], tuple(given.dims)
    if given.HasField("input_data_file"):
        return read_raw(folder / _warm_up_file(given), dtype, shape, "warm-up file")
    if given.HasField("random_data") and dtype != STRING:
        return random_values(dtype, shape)
    return np.full(shape, b"" if dtype == STRING else 0, dtype)


def _warm_up_file(given: ModelWarmup.Input) -> str:
    return str(Path("warmup", within(given.input_data_file)))
