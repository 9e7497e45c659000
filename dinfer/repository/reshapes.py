"""Triton's `reshape`, by which clients see a tensor in another shape than the model. It becomes a layer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinfer.errors import ModelError
from dinfer.graph import Graph, Layer, TensorInfo, Weight, format_shape
from dinfer.graph.names import UniqueNames
from dinfer.network.draft import renamed
from dinfer.repository.entries import Reshape

_BATCH, _FREE = 0, -1  # as ONNX's Reshape has them


def with_reshapes(graph: Graph, reshapes: Sequence[Reshape]) -> Graph:
    for reshape in reshapes:
        if reshape.tensor in (*graph.inputs, *graph.outputs):  # a name that it lacks gets a note
            if problem := _problem(graph, reshape):
                raise ModelError(f"The reshape of {reshape.tensor!r} cannot be followed, since {problem}.")
            graph = _reshaped(graph, reshape)
    return graph


def _problem(graph: Graph, reshape: Reshape) -> str:
    name, outer, inner, batched = reshape
    if graph.dialect != "onnx":
        return "the model is not ONNX"
    if math.prod(outer) != math.prod(inner) or 0 in inner:
        return f"{list(outer)} and {list(inner)} differ in size"
    if max(outer.count(_FREE), inner.count(_FREE)) > 1:
        return "it has several free dimensions"
    if (name in graph.inputs) == (name in graph.outputs) or name in graph.constants:
        return "no layer computes it"
    if any(name in layer.captures for layer in graph.layers):
        return "a loop or a branch reads it"
    own, stated = graph.tensors[name].shape, (_FREE,) * batched + inner
    if own is not None and (
        len(own) != len(stated)
        or any(
            isinstance(dim, int) and size not in (dim, _FREE) for dim, size in zip(own, stated, strict=True)
        )
    ):
        return f"it gives {list(stated)} where the model has {format_shape(own)}"
    return ""


def _reshaped(graph: Graph, reshape: Reshape) -> Graph:
    """The tensor's name goes to the side that clients see."""
    name, outer, inner, batched = reshape
    names, info = UniqueNames([*graph.tensors, *(layer.name for layer in graph.layers)]), graph.tensors[name]
    own, target, label = (names.claim(f"{name}/{part}") for part in ("own", "shape", "reshape"))
    layers = [renamed(layer, {name: own}) for layer in graph.layers]
    if name in graph.inputs:
        layers.insert(0, Layer(label, "onnx.Reshape", (name, target), (own,)))
    else:
        layers.append(Layer(label, "onnx.Reshape", (own, target), (name,)))
    sizes = np.array((_BATCH,) * batched + (inner if name in graph.inputs else outer), np.int64)
    seen = (*(info.shape or (None,))[:batched], *(None if dim == _FREE else dim for dim in outer))
    tensors = {
        name: replace(info, shape=seen),
        own: replace(info, name=own),
        target: TensorInfo(target, sizes.dtype, sizes.shape),
    }
    return replace(
        graph,
        layers=tuple(layers),
        tensors={**graph.tensors, **tensors},
        constants={**graph.constants, target: Weight.of(sizes)},
    )
