"""The inputs that a config.pbtxt's `sequence_batching` has the server make: state and control inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from google.protobuf.text_format import ParseBool, ParseFloat, ParseInteger

from dinfer.ir.graph import STRING, Shape, TensorInfo, format_shape
from dinfer.ir.graph.strings import map_to_text, pack_strings
from dinfer.runtime.wire.datatypes import DATATYPES, DTYPES
from dinfer.serving.gateway.catalogue import Control
from dinfer.serving.repository.entries import ListedState
from dinfer.serving.repository.fields import (
    take_dtype,
    take_flag,
    take_messages,
    take_sizes,
    take_text,
    take_texts,
    within,
)
from dinfer.serving.repository.raw_files import read_raw
from dinfer.serving.repository.text_format import Fields

_KINDS: dict[str, Literal["start", "end", "ready", "id"]] = {
    "CONTROL_SEQUENCE_START": "start",
    "CONTROL_SEQUENCE_END": "end",
    "CONTROL_SEQUENCE_READY": "ready",
    "CONTROL_SEQUENCE_CORRID": "id",
}
_FALSE_TRUE = {
    "fp32_false_true": ("FP32", ParseFloat),
    "int32_false_true": ("INT32", lambda text: ParseInteger(text, is_signed=True)),
    "bool_false_true": ("BOOL", ParseBool),
}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


def take_controls(config: Fields) -> tuple[Control, ...]:
    """Each has the shape [1]. A model whose max_batch_size is not 0 gets [1, 1]."""
    controls: dict[str, Control] = {}
    for tensor in _in_sequence_batching(config, "control_input"):
        if not (name := take_text(tensor, "name")):
            raise ValueError("a control_input has no name")
        if len(given := take_messages(tensor, "control")) != 1:
            raise ValueError(f"the control_input {name[:200]!r} needs one control, not {len(given)}")
        control = _control(name, given[0])
        for other in controls.values():
            if other.tensor == name or other.kind == control.kind:
                raise ValueError(
                    f"the control inputs {other.tensor[:200]!r} and {name[:200]!r} share a name or a kind"
                )
        controls[name] = control
    return tuple(controls.values())


def take_states(config: Fields, folder: Path) -> tuple[ListedState, ...]:
    return tuple(_state(state, folder) for state in _in_sequence_batching(config, "state"))


def _in_sequence_batching(config: Fields, key: str) -> Iterator[Fields]:
    for sequences in take_messages(config, "sequence_batching"):
        yield from take_messages(sequences, key)


def _control(name: str, control: Fields) -> Control:
    what = f"the control_input {name[:200]!r}"
    kind = take_text(control, "kind") or "CONTROL_SEQUENCE_START"  # protobuf's default
    if kind not in _KINDS:
        raise ValueError(f"the kind {kind[:40]!r} of {what} is unknown")
    pairs = [(key, texts) for key in _FALSE_TRUE if (texts := take_texts(control, key))]
    if _KINDS[kind] == "id":
        dtype = take_dtype(control, name)
        if pairs or dtype is None or DATATYPES[dtype] not in _ID_TYPES:
            raise ValueError(
                f"{what} needs a data_type of a string or a 32- or 64-bit integer, and no false_true values"
            )
        return Control(name, "id", DATATYPES[dtype], (1,))
    control.pop("data_type", None)  # its values settle that
    if [len(texts) for _, texts in pairs] != [2]:
        raise ValueError(f"{what} needs two values in one of {', '.join(_FALSE_TRUE)}")
    ((key, texts),) = pairs
    datatype, parse = _FALSE_TRUE[key]
    false, true = (np.array(parse(text), DTYPES[datatype]).tobytes() for text in texts)
    return Control(name, _KINDS[kind], datatype, (1,), (false, true))


def _state(state: Fields, folder: Path) -> ListedState:
    name, output = take_text(state, "input_name"), take_text(state, "output_name")
    what = f"the state {(name or output)[:200]!r}"
    dtype, dims = take_dtype(state, name), take_sizes(state, "dims")
    if not name or not output or dtype is None:
        raise ValueError(f"{what} needs an input_name, an output_name and a data_type")
    listed = ListedState(name, output, dtype, dims)
    if not (initials := take_messages(state, "initial_state")):
        return listed
    initial, *others = initials
    if others:
        raise ValueError(f"{what} has more than one initial_state")
    initial.pop("name", None)
    if (stated := take_dtype(initial, name)) is None or stated != dtype:
        raise ValueError(f"the initial_state of {what} needs the state's data_type, {DATATYPES[dtype]}")
    sizes = take_sizes(initial, "dims")
    if None in sizes or not TensorInfo(name, dtype, dims).admits(shape := cast(Shape, sizes)):
        raise ValueError(
            f"the initial_state of {what} needs fixed dims that fit {format_shape(dims)}, "
            f"not {format_shape(sizes)}"
        )
    is_zero, file_name = take_flag(initial, "zero_data"), take_text(initial, "data_file")
    if is_zero == bool(file_name):
        raise ValueError(f"the initial_state of {what} needs either zero_data or a data_file")
    data = None if is_zero else _read(folder / within(str(Path("initial_state", file_name))), dtype, shape)
    return listed._replace(initial_dims=shape, initial_data=data)


def _read(path: Path, dtype: np.dtype[Any], shape: Shape) -> bytes:
    values = read_raw(path, dtype, shape, "initial state")
    return pack_strings(map_to_text(values)) if dtype == STRING else values.tobytes()
