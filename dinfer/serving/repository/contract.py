"""Holds a model to its config.pbtxt, and completes what that leaves out, as Triton's ONNX backend does."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from dinfer.errors import ModelError, listing
from dinfer.ir.dialects import constant_value, get_dialect
from dinfer.ir.graph import STRING, Dim, Graph, Shape, TensorInfo, format_shape
from dinfer.ir.graph.strings import map_to_bytes
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.serving.gateway.catalogue import Control
from dinfer.serving.gateway.contract import Contract, Sizes, TensorSpec
from dinfer.serving.repository.entries import Listed, Listing
from dinfer.serving.repository.sequences import bind_sequences, with_listed_sizes

DEFAULT_MAX_BATCH = 4
_PLATFORMS = {"onnx": ("onnxruntime_onnx", "onnxruntime")}


class Bound(NamedTuple):
    graph: Graph
    """With an input for each constant that a request may override."""
    contract: Contract
    max_batch: int
    controls: tuple[Control, ...]


def bind(graph: Graph, listed: Listing, default_max_batch: int | None = None) -> Bound:
    """Raises a ModelError that names the first tensor on which the two disagree."""
    optional = [each.name for each in listed.inputs if each.optional]
    graph = _with_overrides(graph, [*optional, *listed.made_inputs])
    graph, controls = bind_sequences(graph, listed)
    made = {each.tensor for each in controls}
    infos = [info for info in graph.input_infos if info.name not in made]
    inputs = _pair("input", listed.inputs, infos, graph.input_aliases, graph)
    _check_required(infos, inputs)
    infos = [graph.tensors[name] for name in dict.fromkeys(graph.outputs)]
    outputs = _pair("output", listed.outputs, infos, graph.output_aliases, graph)

    max_batch = listed.max_batch_size
    is_settled = max_batch or (listed.inputs and listed.outputs) or listed.made_inputs
    if not is_settled and _can_batch(graph, [*inputs, *outputs]):
        max_batch = default_max_batch or DEFAULT_MAX_BATCH
    contract = Contract(
        {each.name: _spec("input", each, info, max_batch) for each, info in inputs},
        {each.name: _spec("output", each, info, max_batch) for each, info in outputs},
        *_PLATFORMS.get(graph.dialect, (get_dialect(graph.dialect).platform, "dinfer")),
    )
    _check_input_sizes(graph, contract)
    _check_output_sizes(with_listed_sizes(graph, listed, controls), contract)
    # An output that only its engine can type is given the stated type, which the engine then checks.
    typed = {
        spec.tensor: replace(graph.tensors[spec.tensor], dtype=spec.info.dtype)
        for spec in contract.outputs.values()
    }
    return Bound(replace(graph, tensors={**graph.tensors, **typed}), contract, max_batch, controls)


def without_unlisted_outputs(graph: Graph, contract: Contract, keep_layers: bool) -> Graph:
    """`keep_layers` is for a saved plan or pins, which may name the layers that only those outputs need."""
    listed = {spec.tensor for spec in contract.outputs.values()}
    outputs = tuple(
        name
        for name in graph.outputs
        if name in listed or (keep_layers and graph.tensors[name].dtype in DATATYPES)
    )
    aliases = {alias: name for alias, name in graph.output_aliases.items() if name in outputs}
    return replace(graph, outputs=outputs, output_aliases=aliases)


def typical_shapes(
    graph: Graph, contract: Contract, given: Mapping[str, Sequence[int]] | None
) -> Mapping[str, Sequence[int]] | None:
    """In the model's terms: those given in the clients', or else the only ones that clients may send."""
    specs = {spec.tensor: spec for spec in contract.inputs.values() if not spec.info.optional}
    if given:
        found = {name: specs.get(graph.input_aliases.get(name, name)) for name in given}
        return {
            name: spec.model_shape(tuple(shape))
            if (spec := found[name]) and spec.info.admits(shape)
            else shape
            for name, shape in given.items()
        }
    fixed: dict[str, Shape] = {}
    for name, spec in specs.items():
        if (sizes := _model_sizes(spec)) is None or None in sizes[1:]:
            return given
        if sizes != _sizes(graph.tensors[name].shape):
            fixed[name] = tuple(1 if size is None else size for size in sizes)
    return fixed or given


def _with_overrides(graph: Graph, optional: Iterable[str]) -> Graph:
    names = [name for name in optional if name in graph.optional_inputs and name in graph.constants]
    if not names:
        return graph
    # What was inferred from their values no longer holds.
    outputs = {
        name: replace(graph.tensors[name], shape=shape)
        for name, shape in graph.declared_shapes.items()
        if name in graph.producers
    }
    inputs = {name: replace(graph.optional_inputs[name], optional=False) for name in names}
    values = {name: constant_value(graph, name) for name in names}
    opened = replace(
        graph,
        inputs=(*graph.inputs, *dict.fromkeys(names)),
        tensors={**graph.tensors, **outputs, **inputs},
        constants={name: weight for name, weight in graph.constants.items() if name not in names},
        defaults={name: map_to_bytes(v) if v.dtype == STRING else np.array(v) for name, v in values.items()},
    )
    return get_dialect(graph.dialect).infer(opened)


def _pair(
    kind: str, listed: Sequence[Listed], infos: Sequence[TensorInfo], aliases: Mapping[str, str], graph: Graph
) -> list[tuple[Listed, TensorInfo]]:
    """Each listed tensor with the model's. Where none is listed, all are, in the order of their names."""
    own = {info.name: info for info in infos}
    if not listed:
        return [(Listed(name, optional=own[name].optional), own[name]) for name in sorted(own)]
    pairs: dict[str, tuple[Listed, TensorInfo]] = {}
    for each in listed:
        name = each.name if each.name in own else aliases.get(each.name, each.name)
        if name in pairs:
            _refuse(f"the {kind} {name!r} is listed twice")
        if name not in own and kind == "input" and name in graph.optional_inputs:
            _refuse(f"the input {name!r} has a default value in the model, so it needs `optional: true`")
        if name not in own:
            _refuse(f"it has no {kind} {each.name[:200]!r}; its {kind}s are {listing(own)}")
        pairs[name] = each, own[name]
    return list(pairs.values())


def _check_required(infos: Sequence[TensorInfo], inputs: Sequence[tuple[Listed, TensorInfo]]) -> None:
    named = {info.name for _, info in inputs}
    for info in infos:
        if info.name not in named and not info.optional:
            _refuse(f"its input {info.name!r} is not listed")
    for each, info in inputs:
        if each.optional and not info.optional:
            _refuse(f"the input {each.name!r} is listed as optional, but the model needs it")


def _can_batch(graph: Graph, pairs: Sequence[tuple[Listed, TensorInfo]]) -> bool:
    """Every first dimension is free, and whatever `dims` are given leave it out."""
    shapes = [graph.tensors[name].shape for name in (*graph.inputs, *graph.outputs)]
    shapes += [shape for shape in graph.declared_shapes.values() if shape is not None]
    return (
        bool(graph.inputs)
        and all(shape and not isinstance(shape[0], int) for shape in shapes)
        and not any(each.optional for each, _ in pairs)
        and all(each.inner is None or len(each.inner) + 1 == len(info.shape or ()) for each, info in pairs)
    )


def _spec(kind: str, listed: Listed, own: TensorInfo, max_batch: int) -> TensorSpec:
    what, shape = f"the {kind} {listed.name!r}", _sizes(own.shape)
    if listed.dtype is not None and (own.dtype is not None or own.details) and listed.dtype != own.dtype:
        found = "not a tensor" if own.dtype is None else DATATYPES.get(own.dtype, own.dtype)
        _refuse(f"{what} is {found} in the model, but is listed as {DATATYPES[listed.dtype]}")
    if max_batch and listed.optional:
        _refuse(f"{what} is optional, which needs a max_batch_size of 0, not {max_batch}")
    if max_batch and shape is not None and shape[:1] != (None,):
        _refuse(
            f"max_batch_size is {max_batch}, but {what} is {format_shape(own.shape)} in the model, "
            f"with no free first dimension"
        )
    batch: Sizes = (None,) * bool(max_batch)
    if listed.dims is None or listed.inner is None:
        inner = shape
        outer = (*batch, 1) if shape == batch else shape  # Triton has no tensor without `dims`
    else:
        outer, inner = batch + listed.dims, batch + listed.inner
        if _count(outer) != _count(inner):
            _refuse(f"the dims of {what} and its reshape differ in size: {_both(outer, inner)}")
        if shape == () and set(inner) == {1}:
            inner = ()
    dtype = own.dtype if listed.dtype is None else listed.dtype
    info = replace(own, name=listed.name, dtype=dtype, shape=outer, optional=listed.optional)
    if listed.dims is None and inner == outer:
        info = replace(info, shape=own.shape)  # with the names of its free sizes
    if inner != outer and own.quantization and own.quantization.axis is not None:
        info = replace(info, quantization=None)  # its axis is one of the model's shape
    return TensorSpec(info, own.name, None if inner == outer else inner)


def _check_input_sizes(graph: Graph, contract: Contract) -> None:
    """A free size may be fixed. A fixed one may not be freed, since clients could then send any."""
    own = {info.name: info.shape for info in graph.input_infos}
    for spec in contract.inputs.values():
        shape, stated = _sizes(own[spec.tensor]), _model_sizes(spec)
        if shape is None or stated is None:
            continue
        if len(shape) != len(stated) or any(a not in (None, b) for a, b in zip(shape, stated, strict=True)):
            _refuse_sizes("input", spec, own[spec.tensor])


def _check_output_sizes(graph: Graph, contract: Contract) -> None:
    """They must be the model's, or follow from the sizes that the inputs are held to."""
    narrowed: Graph | None = None
    for spec in contract.outputs.values():
        own = graph.tensors[spec.tensor].shape
        shape, stated = _sizes(own), _model_sizes(spec)
        if shape is None or stated is None or shape == stated:
            continue
        if len(shape) != len(stated):
            _refuse_sizes("output", spec, own)
        narrowed = narrowed or _with_fixed_inputs(graph, contract)
        sources = shape, narrowed.tensors[spec.tensor].shape, graph.declared_shapes.get(spec.tensor)
        for axis, size in enumerate(stated):
            known = (each[axis] for each in sources if each and len(each) == len(shape))
            if size not in (shape[axis], next((dim for dim in known if isinstance(dim, int)), None)):
                _refuse_sizes("output", spec, own)


def _with_fixed_inputs(graph: Graph, contract: Contract) -> Graph:
    fixed = {
        spec.tensor: replace(graph.tensors[spec.tensor], shape=_model_sizes(spec))
        for spec in contract.inputs.values()
        if graph.tensors[spec.tensor].dtype is not None
    }
    return get_dialect(graph.dialect).infer(replace(graph, tensors={**graph.tensors, **fixed}))


def _sizes(shape: Sequence[Dim] | None) -> Sizes | None:
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def _model_sizes(spec: TensorSpec) -> Sizes | None:
    return _sizes(spec.info.shape) if spec.reshape is None else spec.reshape


def _count(sizes: Sizes) -> tuple[int, int]:
    """The free sizes, and the product of the rest."""
    return sizes.count(None), math.prod(size for size in sizes if size is not None)


def _both(first: Sizes, second: Sizes) -> str:
    return f"{format_shape(first)} and {format_shape(second)}"


def _refuse_sizes(kind: str, spec: TensorSpec, own: Sequence[Dim] | None) -> NoReturn:
    stated = [-1 if size is None else size for size in _model_sizes(spec) or ()]
    _refuse(
        f"the {kind} {spec.info.name!r} is {format_shape(own)} in the model, "
        f"but max_batch_size and its dims or reshape make it {stated}"
    )


def _refuse(problem: str) -> NoReturn:
    raise ModelError(f"The model contradicts its config.pbtxt: {problem}.")
