"""Features of a config.pbtxt that change what clients send or get, and that dinfer lacks."""

from collections.abc import Iterator
from pathlib import Path

from dinfer.errors import ModelError, listing
from dinfer.serving.repository.entries import KINDS, Kind
from dinfer.serving.repository.fields import take_flag, take_messages
from dinfer.serving.repository.text_format import Fields


def refuse_unsupported(config: Fields, folder: Path, kind: Kind) -> None:
    """A flag that this kind of model lacks is taken out of `config`, since it may be there as false."""
    if used := list(dict.fromkeys(_unsupported(config, kind))):
        raise ModelError(
            f"The config of {folder} uses {listing(used)}, which dinfer does not support for {KINDS[kind]}."
        )


def _unsupported(config: Fields, kind: Kind) -> Iterator[str]:
    yield from (key for key in ("batch_input", "batch_output") if config.get(key))
    flags = [
        (side, flag)
        for side in ("input", "output")
        for flag in ("is_shape_tensor", "is_non_linear_format_io")
    ]
    flags.append(("sequence_batching", "iterative_sequence"))
    if kind == "file":
        flags += [("input", "allow_ragged_batch"), ("model_transaction_policy", "decoupled")]
    for key, flag in flags:
        yield from (f"{key}.{flag}" for message in take_messages(config, key) if take_flag(message, flag))
    if kind != "file" and any(each.get("state") for each in take_messages(config, "sequence_batching")):
        yield "sequence_batching.state"
