"""Makes an index out of range an error, on engines that would gather zeros or step outside a tensor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dinfer.backend import Graph, InputError, Layer, Workload
from dinfer.ir.dialects.constants import plain_value
from dinfer_workers.backends.checks import CheckedWorkload, Emitter, checkable_bodies, with_checks


class _Indexing(NamedTuple):
    indices: int
    """The place of that operand, as is `data`."""
    data: int
    axis_option: str = ""
    """The option that names the axis, if that is not always the first."""
    are_coordinates: bool = False
    """Whether the indices' last axis has one index for each axis of the data, from that axis on."""
    may_be_negative: bool = False


_ALONG_AN_AXIS = [_Indexing(1, 0, "axis", may_be_negative=True)]
_COORDINATES = [_Indexing(1, 0, "batch_dims", are_coordinates=True, may_be_negative=True)]
_INDEXING = {
    "onnx.Gather": _ALONG_AN_AXIS,
    "onnx.GatherElements": _ALONG_AN_AXIS,
    "onnx.GatherND": _COORDINATES,
    "onnx.RoiAlign": [_Indexing(2, 0)],
    "onnx.RotaryEmbedding": [_Indexing(3, 1)],
    "onnx.Scatter": _ALONG_AN_AXIS,
    "onnx.ScatterElements": _ALONG_AN_AXIS,
    "onnx.ScatterND": _COORDINATES,
    "onnx.com.microsoft:EmbedLayerNormalization": [_Indexing(0, 2), _Indexing(1, 4), _Indexing(8, 3)],
    "onnx.com.microsoft:GatherBlockQuantized": [_Indexing(1, 0, "gather_axis", may_be_negative=True)],
    "onnx.com.microsoft:GatherND": _COORDINATES,
    "onnx.com.microsoft:RotaryEmbedding": [_Indexing(1, 2)],
    "tflite.EMBEDDING_LOOKUP": [_Indexing(0, 1)],
    "tflite.GATHER": [_Indexing(1, 0, "axis")],
    "tflite.GATHER_ND": [_Indexing(1, 0, are_coordinates=True)],
}
# Their bounds are not simply the sizes of an operand.
_UNCHECKED = set(
    "MaxUnpool NegativeLogLikelihoodLoss ReverseSequence SoftmaxCrossEntropyLoss TensorScatter "
    "EMBEDDING_LOOKUP_SPARSE REVERSE_SEQUENCE SCATTER_ND SEGMENT_SUM SPARSE_TO_DENSE UNSORTED_SEGMENT_MAX "
    "UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM".split()
)


def unchecked_indices(layer: Layer) -> str | None:
    """The reason to refuse a layer that has indices which cannot be checked."""
    out_of_reach = (x for body in layer.bodies if body not in checkable_bodies(layer) for x in body.layers)
    if layer.op_type in _UNCHECKED or any(x.op in _INDEXING for outer in out_of_reach for x in outer.walk()):
        return "it would not notice an index that is out of range"
    return next(filter(None, (unchecked_indices(x) for body in layer.bodies for x in body.layers)), None)


def index_operands(layer: Layer) -> list[str]:
    return [layer.inputs[indexing.indices] for indexing in _indexings(layer)]


def out_of_range(layer: Layer) -> InputError:
    where = "in a body of" if layer.bodies else "of"
    name = layer.origins[0] if layer.origins else layer.name
    return InputError(f"An index {where} layer {name!r} ({layer.op_type}) is out of range.")


def with_checked_indices(graph: Graph, compile_graph: Callable[[Graph], Workload]) -> Workload:
    checked, counts = with_checks(graph, _check)
    workload = compile_graph(checked)
    errors = {count: partial(out_of_range, layer) for count, layer in counts.items()}
    return CheckedWorkload(workload, errors) if errors else workload


def _indexings(layer: Layer) -> Iterator[_Indexing]:
    return (x for x in _INDEXING.get(layer.op, ()) if any(layer.inputs[x.indices : x.indices + 1]))


def _check(emitter: Emitter, layer: Layer) -> Layer:
    """A wrong index becomes 0, so that the engine stays inside its memory until the run ends."""
    inputs = list(layer.inputs)
    for indexing in _indexings(layer):
        indices = inputs[indexing.indices]
        if _are_safe(emitter, layer, indexing):
            continue
        sizes, low = _sizes(emitter, layer, indexing), emitter.constant(-1, np.int64)
        if indexing.may_be_negative:
            low = emitter.op("Sub", low, sizes)
        wide = emitter.cast(indices, np.int64)
        emitter.require(inside := emitter.between(low, wide, sizes))
        # A plain gather gives zeros, and engines fuse more around one whose indices stay constant.
        if not (layer.op_type.lower() == "gather" and indices in emitter.visible.constants):
            safe = emitter.op("Mul", wide, emitter.cast(inside, np.int64))
            is_narrow = emitter.visible.tensors[indices].dtype == np.int32  # in a body it may be unknown
            inputs[indexing.indices] = emitter.cast(safe, np.int32) if is_narrow else safe
    return layer if tuple(inputs) == layer.inputs else replace(layer, inputs=tuple(inputs))


def _are_safe(emitter: Emitter, layer: Layer, indexing: _Indexing) -> bool:
    """Whether they are constants that no request can put out of range."""
    indices, data = plain_value(emitter.visible, layer.inputs[indexing.indices]), layer.inputs[indexing.data]
    if indices is None:
        return False
    first, shape = layer.attributes.get(indexing.axis_option, 0), emitter.visible.tensors[data].shape or ()
    sizes = shape[first:][: indices.shape[-1] if indexing.are_coordinates else 1]
    if not sizes or not all(isinstance(size, int) for size in sizes):
        source = emitter.visible.producers.get(data)
        return source is not None and source.op == "onnx.Shape"  # whose length is a rank, which is fixed
    limits = np.array(sizes)
    return bool(((-limits * indexing.may_be_negative <= indices) & (indices < limits)).all())


def _sizes(emitter: Emitter, layer: Layer, indexing: _Indexing) -> str:
    """A scalar, or for coordinates a vector. The engine folds it if the shapes are fixed."""

    def entries(tensor: str, axes: object) -> str:
        return emitter.op("Gather", emitter.shape(tensor), emitter.constant(axes, np.int64))

    first = layer.attributes.get(indexing.axis_option, 0)
    indices, data = layer.inputs[indexing.indices], layer.inputs[indexing.data]
    if not indexing.are_coordinates:
        return entries(data, first)
    depth = (emitter.visible.tensors[indices].shape or (None,))[-1]
    if isinstance(depth, int):
        return entries(data, np.arange(first, first + depth))
    start, depths = emitter.constant([first], np.int64), entries(indices, [-1])
    # ONNX takes an end and TFLite a length, which is the same there, since it has no batch axes.
    return emitter.op("Slice", emitter.shape(data), start, emitter.op("Add", start, depths))
