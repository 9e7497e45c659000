"""A decoder's inputs and outputs, by the names that its exporters agree on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dinfer.errors import ModelError, listing
from dinfer.ir.dialects.onnx.decoders.merged import SWITCH
from dinfer.ir.dialects.onnx.state import with_state
from dinfer.ir.graph import Dim, Graph, State, TensorInfo, Weight, format_shape

TOKENS, _MASK, _POSITIONS, _LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
_KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")
_PAST, _PRESENT = re.compile(r"past(?:_key_values)?([._].+)"), re.compile(r"present(?:_key_values)?([._].+)")

# A file may give one name to sizes that differ, so these take the place of its own.
ROWS, NEW, COLUMNS = "rows", "new_tokens", "columns"


class Sizes(NamedTuple):
    """What a config says, for a file that leaves it open."""

    head_size: int | None = None
    heads: int | None = None
    """Of keys and values."""


class Interface(NamedTuple):
    logits: str
    mask: str
    positions: str
    cache: Mapping[str, str]
    """From each input to the output that has its next value."""


def has_cache(graph: Graph) -> bool:
    return TOKENS in graph.inputs and any(map(_PAST.fullmatch, graph.inputs))


def find_interface(graph: Graph) -> Interface:
    if crossed := [name for name in graph.inputs if "encoder" in name or name == "decoder_input_ids"]:
        raise ModelError(
            f"its input {crossed[0]!r} shows an encoder-decoder, and only decoders are supported"
        )
    for kind, needed, names in ("input", TOKENS, graph.inputs), ("output", _LOGITS, graph.outputs):
        if needed not in names:
            raise ModelError(f"it has no {kind} {needed!r}, only {listing(names)}")
    presents = {found[1]: name for name in graph.outputs if (found := _PRESENT.fullmatch(name))}
    pasts = {found[1]: name for name in graph.inputs if (found := _PAST.fullmatch(name))}
    if not pasts:
        raise ModelError("it takes no past_key_values; export it with the task text-generation-with-past")
    if lone := [name for key, name in pasts.items() if key not in presents]:
        raise ModelError(f"no `present` output has the next value of its input {lone[0]!r}")
    known = {TOKENS, _MASK, _POSITIONS, SWITCH, *_KEPT_LOGITS, *pasts.values()}
    if unknown := [name for name in graph.inputs if name not in known]:
        raise ModelError(f"it needs {listing(unknown)}, beyond tokens, a mask, positions and a cache")
    mask, positions = (name if name in graph.inputs else "" for name in (_MASK, _POSITIONS))
    return Interface(_LOGITS, mask, positions, {name: presents[key] for key, name in pasts.items()})


def with_cache_as_state(graph: Graph, interface: Interface, sizes: Sizes) -> Graph:
    """Its only output is then the logits, and its inputs are only those that change from step to step."""
    tensors, constants, states = dict(graph.tensors), dict(graph.constants), []
    for name, last in (TOKENS, NEW), (interface.positions, NEW), (interface.mask, None):
        if name:
            tensors[name] = _per_token(tensors[name], last)
    for name in set(_KEPT_LOGITS).intersection(graph.inputs):
        one = np.ones((1,) * len(tensors[name].shape or ()), tensors[name].dtype)
        tensors[name], constants[name] = replace(tensors[name], shape=one.shape), Weight.of(one)
    for before, after in interface.cache.items():
        shape = _cache_shape(tensors[before], graph.declared_shapes.get(after), sizes)
        tensors[before] = replace(tensors[before], shape=shape)
        tensors[after] = replace(tensors[after], shape=tuple(None if x == COLUMNS else x for x in shape))
        empty = tuple(dim if isinstance(dim, int) else int(dim == ROWS) for dim in shape)
        states.append(State(before, after, Weight.of(b""), empty))
    graph = replace(
        graph,
        inputs=tuple(name for name in graph.inputs if name not in constants),
        outputs=(interface.logits,),
        tensors=tensors,
        constants=constants,
        declared_shapes={},
    )
    return with_state(graph, states)


def _per_token(info: TensorInfo, last: str | None) -> TensorInfo:
    rows, *others = (None, None) if info.shape is None else info.shape or (0,)
    if len(others) != 1 or _is_fixed_size(rows) or _is_fixed_size(others[0]) or (others == [1] and not last):
        raise ModelError(
            f"its input {info.name!r} is {format_shape(info.shape)}, not [batch, tokens] of any size"
        )
    return replace(info, shape=(1 if rows == 1 else ROWS, 1 if others == [1] else last))


def _is_fixed_size(dim: Dim) -> bool:
    return isinstance(dim, int) and dim != 1


def _cache_shape(past: TensorInfo, present: tuple[Dim, ...] | None, sizes: Sizes) -> tuple[Dim, ...]:
    """The axis that grows is its one free size after the first, or else the one that the output renames."""
    dims = list(past.shape or ())
    growing = [axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int)]
    if len(growing) > 1 and present and len(present) == len(dims):
        growing = [axis for axis in growing if dims[axis] != present[axis]] or growing
    if len(growing) > 1 and len(dims) == 4 and 2 in growing:
        growing = [2]
    described = f"its cache {past.name!r} is {format_shape(past.shape)}"
    if len(growing) != 1 or _is_fixed_size(dims[0]):
        raise ModelError(f"{described}, but must begin with the batch and have one axis that grows")
    for axis, dim in enumerate(dims):
        if axis and axis not in growing and not isinstance(dim, int):
            dims[axis] = sizes.heads if axis == 1 and len(dims) == 4 else sizes.head_size
            if dims[axis] is None:
                raise ModelError(f"{described}, and no config beside it gives the size of axis {axis}")
    dims[0], dims[growing[0]] = 1 if dims[0] == 1 else ROWS, COLUMNS
    return tuple(dims)
