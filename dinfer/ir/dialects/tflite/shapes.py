"""Shapes that are certain.

Only those of inputs, state and constants are taken from the file. LiteRT works out the rest anew, so a file
may hold any placeholder there. They are derived for the common operators, and unknown after any other.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.dialects.tflite.elementwise import BINARY, UNARY
from dinfer.ir.dialects.tflite.windows import SAME, WINDOWED, window_of
from dinfer.ir.graph import Graph, Layer, Shape

Rule = Callable[[Graph, Layer, Sequence[KnownShape]], KnownShape | None]

_SHAPE_KEEPERS = UNARY | set("DENSIFY DEQUANTIZE L2_NORMALIZATION LOG_SOFTMAX QUANTIZE SOFTMAX".split())
_REDUCTIONS = ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")


def known_shapes(graph: Graph) -> Mapping[str, KnownShape]:
    shapes: dict[str, KnownShape] = {
        name: cast(KnownShape, graph.tensors[name].shape)
        for name in (*graph.inputs, *graph.constants, *(state.before for state in graph.state))
        if graph.tensors[name].shape is not None
    }
    for layer in graph.layers:
        operands = [name for name in layer.inputs if name]
        shape = None
        if layer.op_type == "RESHAPE":
            shape = _reshaped(graph, layer, shapes.get(operands[0]))
        elif layer.op_type in _RULES and all(name in shapes for name in operands):
            try:
                shape = _RULES[layer.op_type](graph, layer, [shapes[name] for name in operands])
            except (LookupError, ValueError):  # operands that do not fit, which a backend will refuse
                continue
        if shape is not None:
            shapes[layer.outputs[0]] = shape
    return shapes


def _reshaped(graph: Graph, layer: Layer, source: KnownShape | None) -> KnownShape | None:
    if any(layer.inputs[1:]):
        is_vector = len(graph.tensors[layer.inputs[1]].shape or ()) == 1
        target = plain_integers(graph, layer.inputs[1]) if is_vector else None
    else:
        target = layer.attributes.get("new_shape")
    if target is None or 0 in target:
        return None
    rest = None if source is None or None in source else math.prod(cast(Shape, source)) // -math.prod(target)
    return tuple(rest if size < 0 else size for size in target)


def _broadcast(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape:
    columns = itertools.zip_longest(*map(reversed, operands), fillvalue=1)
    sizes = [
        next((n for n in column if n not in (1, None)), None if None in column else 1) for column in columns
    ]
    return tuple(reversed(sizes))


def _transposed(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    order = plain_integers(graph, layer.inputs[1])
    return None if order is None else tuple(operands[0][axis] for axis in order)


def _expanded(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    axes, shape = plain_integers(graph, layer.inputs[1]), operands[0]
    if axes is None:
        return None
    axis = axes[0] % (len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


def _squeezed(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    shape = operands[0]
    if axes := layer.attributes.get("squeeze_dims"):
        return tuple(size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & set(axes))
    return None if None in shape else tuple(size for size in shape if size != 1)


def _padded(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    pads = plain_integers(graph, layer.inputs[1])
    if pads is None:
        return None
    sides = zip(operands[0], pads[::2], pads[1::2], strict=True)
    return tuple(None if size is None else size + before + after for size, before, after in sides)


def _windowed(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    batch, height, width, channels = operands[0]
    window = window_of(layer, operands[1] if len(operands) > 1 else None)
    if window is None:
        return None
    if len(operands) > 1:
        channels = operands[1][0 if layer.op_type == "CONV_2D" else 3]
    same = layer.attributes["padding"] == SAME
    sizes = (
        None if size is None else (size - (1 if same else span)) // stride + 1
        for size, (span, stride) in zip((height, width), window, strict=True)
    )
    return (batch, *sizes, channels)


def _joined(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape:
    axis, shape = layer.attributes.get("axis", 0), list(operands[0])
    sizes = tuple(operand[axis] for operand in operands)
    shape[axis] = None if None in sizes else sum(cast(Shape, sizes))
    return tuple(shape)


def _reduced(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape | None:
    axes, shape = plain_integers(graph, layer.inputs[1]), operands[0]
    if axes is None:
        return None
    reduced = [axis in axes or axis - len(shape) in axes for axis in range(len(shape))]
    if layer.attributes.get("keep_dims"):
        return tuple(1 if gone else size for size, gone in zip(shape, reduced, strict=True))
    return tuple(size for size, gone in zip(shape, reduced, strict=True) if not gone)


def _connected(graph: Graph, layer: Layer, operands: Sequence[KnownShape]) -> KnownShape:
    shape, (units, depth) = operands[:2]
    if layer.attributes.get("keep_num_dims"):
        return (*shape[:-1], units)
    return (None if None in shape or not depth else math.prod(cast(Shape, shape)) // depth, units)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_SHAPE_KEEPERS, lambda _graph, _layer, operands: operands[0]),
    **dict.fromkeys((*BINARY, "PRELU"), _broadcast),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _padded),
    **dict.fromkeys(WINDOWED, _windowed),
    **dict.fromkeys(_REDUCTIONS, _reduced),
    "BROADCAST_TO": lambda graph, layer, _operands: plain_integers(graph, layer.inputs[1]),
    "CONCATENATION": _joined,
    "EXPAND_DIMS": _expanded,
    "FULLY_CONNECTED": _connected,
    "SQUEEZE": _squeezed,
    "TRANSPOSE": _transposed,
}
