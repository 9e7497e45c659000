"""Operations that only move data. Each keeps its operand's quantization."""

import math
from collections.abc import Sequence

import numpy as np

from dinfer.compiler.lowering.tosa.arithmetic import cast, select
from dinfer.compiler.lowering.tosa.dtypes import BOOL, INT8, INT16, INT32
from dinfer.compiler.lowering.tosa.emitter import Value
from dinfer.compiler.lowering.tosa.operators import MAX_LIST
from dinfer.ir.graph import Array, Shape

Margins = Sequence[Sequence[int]]
"""Before and after each axis."""


def crop(x: Value, starts: Sequence[int], sizes: Sequence[int]) -> Value:
    if any(start < 0 or start + size > n for start, size, n in zip(starts, sizes, x.shape, strict=True)):
        raise ValueError(f"{list(sizes)} from {list(starts)} on is not within {list(x.shape)}")
    if tuple(sizes) == x.shape:
        return x
    source, order = x.builder.untransposed(x)
    starts, sizes = _unordered(starts, order), _unordered(sizes, order)
    return _moved(x, "SLICE", [source, *map(x.builder.shape_operand, (starts, sizes))], sizes, order)


def crop_axis(x: Value, axis: int, start: int, size: int) -> Value:
    return crop(x, _with((0,) * x.rank, x.axis(axis), start), _with(x.shape, x.axis(axis), size))


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[x.axis(axis)]:
        raise ValueError(f"parts of {list(sizes)} do not make up axis {axis} of {list(x.shape)}")
    return [crop_axis(x, axis, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def strided_slice(x: Value, ranges: Sequence[range]) -> Value:
    """The indices to take along each axis, as `range(size)[start:stop:step]` gives them."""
    x = crop(
        x, [min(r[0], r[-1]) if r else 0 for r in ranges], [abs(r[-1] - r[0]) + 1 if r else 0 for r in ranges]
    )
    for axis, indices in enumerate(ranges):
        if len(indices) > 1:
            x = _every(reverse(x, axis) if indices.step < 0 else x, axis, abs(indices.step))
    return x


def _every(x: Value, axis: int, step: int) -> Value:
    if step == 1:
        return x
    count = -(-x.shape[axis] // step)
    padded = pad(x, [(0, count * step - n if place == axis else 0) for place, n in enumerate(x.shape)])
    groups = padded.reshape(math.prod(x.shape[:axis]), count, step, -1)
    return crop_axis(groups, 2, 0, 1).reshape(*_with(x.shape, axis, count))


def pad(x: Value, margins: Margins, value: "Value | float | None" = None) -> Value:
    """By default with the zero point. A negative margin crops."""
    starts = [max(-before, 0) for before, _ in margins]
    x = crop(x, starts, [n + min(b, 0) + min(a, 0) for n, (b, a) in zip(x.shape, margins, strict=True)])
    margins = np.maximum(margins, 0).tolist()
    if not np.any(margins):
        return x
    builder = x.builder
    if isinstance(value, Value) and not value.is_constant:  # as PAD's has to be
        inside = pad(builder.computed(BOOL, x.shape, lambda: np.ones(x.shape)), margins)
        return select(inside, pad(x, margins), value.reshape()).quantized(x.quantization)
    source, order = builder.untransposed(x)
    amounts = np.array(margins)[np.argsort(order)]
    if not isinstance(value, Value):
        value = builder.constant(x.zero_point if value is None else value, x.dtype)
    if value.dtype != x.dtype:
        raise ValueError(f"it pads {x.dtype} with {value.dtype}")
    operands = [source, builder.shape_operand(amounts.ravel().tolist()), value.reshape(1)]
    return _moved(x, "PAD", operands, amounts.sum(axis=1) + source.shape, order)


def pad_from_within(x: Value, margins: Margins, mode: str) -> Value:
    """`mode` is `reflect`, `symmetric`, `edge` or `wrap`, as for NumPy."""
    for axis, (size, margin) in enumerate(zip(x.shape, margins, strict=True)):
        if any(margin):
            x = take(x, np.pad(np.arange(size), margin, mode), axis)  # type: ignore[call-overload]
    return x


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = first.axis(axis)
    if len({(part.dtype, _with(part.shape, axis, 0)) for part in parts}) > 1:
        raise ValueError(f"it joins {', '.join(f'{p.dtype} {list(p.shape)}' for p in parts)} on axis {axis}")
    if len(parts) > MAX_LIST:
        return concat([concat(parts[n : n + MAX_LIST], axis) for n in range(0, len(parts), MAX_LIST)], axis)
    if len(parts) == 1:
        return first
    if first.dtype == INT16:  # Arm's validator allows a CONCAT of these only from TOSA 1.1 on
        return cast(concat([cast(part, INT32) for part in parts], axis), INT16).quantized(first.quantization)
    sources, order = first.builder.untransposed_together(parts)
    shape = _with(sources[0].shape, order[axis], sum(part.shape[axis] for part in parts))
    return _moved(first, "CONCAT", sources, shape, order, axis=order[axis])


def reverse(x: Value, axis: int) -> Value:
    source, order = x.builder.untransposed(x)
    return _moved(x, "REVERSE", [source], source.shape, order, axis=order[x.axis(axis)])


def tile(x: Value, repeats: Sequence[int]) -> Value:
    if len(repeats) != x.rank:
        raise ValueError(f"it repeats {list(x.shape)} by {list(repeats)}")
    if set(repeats) <= {1}:
        return x
    source, order = x.builder.untransposed(x)
    repeats = _unordered(repeats, order)
    return _moved(
        x, "TILE", [source, x.builder.shape_operand(repeats)], np.multiply(source.shape, repeats), order
    )


def broadcast(x: Value, shape: Shape) -> Value:
    """To the shape that `x` and `shape` have in common."""
    shape = np.broadcast_shapes(x.shape, shape)
    x = x.reshape(*[1] * (len(shape) - x.rank), *x.shape)
    return tile(x, [wanted // size for wanted, size in zip(shape, x.shape, strict=True)])


def gather(x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """As NumPy's `take`, for int32 indices that are not negative. One that is out of range fails the run."""
    if x.dtype == BOOL:
        return cast(gather(cast(x, INT8), indices, axis, batch_axes), BOOL)
    axis = x.axis(axis)
    if indices.dtype != INT32 or batch_axes > axis or indices.shape[:batch_axes] != x.shape[:batch_axes]:
        raise ValueError(f"it gathers from {list(x.shape)} with {indices.dtype} {list(indices.shape)}")
    batch, outer = math.prod(x.shape[:batch_axes]), math.prod(x.shape[batch_axes:axis])
    rows = x.reshape(batch * outer, x.shape[axis], -1)
    places = tile(indices.reshape(batch, 1, -1), (1, outer, 1)).reshape(batch * outer, -1)
    taken = x.builder.op("GATHER", [rows, places], x.dtype, (*places.shape, rows.shape[2]))
    shape = (*x.shape[:axis], *indices.shape[batch_axes:], *x.shape[axis + 1 :])
    return taken.reshape(*shape).quantized(x.quantization)


def take(x: Value, indices: Array, axis: int) -> Value:
    """With indices that are known now. They may count from the back."""
    axis = x.axis(axis)
    size = x.shape[axis]
    if indices.size and not -size <= indices.min() <= indices.max() < size:
        raise ValueError(f"an index is outside axis {axis} of {list(x.shape)}")
    places = (indices % size).ravel()
    if places.size and np.array_equal(places, places[0] + np.arange(places.size)):
        taken = crop_axis(x, axis, int(places[0]), places.size)
    else:
        source, order = x.builder.untransposed(x)
        constant = x.builder.computed(INT32, places.shape, lambda: places)
        taken = gather(source, constant, order[axis]).transpose(*order)
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def depth_to_space(x: Value, block: int) -> Value:
    """For NHWC, whose channels are ordered by row, column and then the result's channel."""
    n, h, w, c = x.shape
    blocks = x.reshape(n, h, w, block, block, c // block**2).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(n, h * block, w * block, c // block**2)


def space_to_depth(x: Value, block: int) -> Value:
    """The inverse of `depth_to_space`."""
    n, h, w, c = x.shape
    blocks = x.reshape(n, h // block, block, w // block, block, c).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(n, h // block, w // block, c * block**2)


def _moved(
    x: Value,
    op_type: str,
    operands: Sequence[Value],
    shape: Sequence[int] | Array,
    order: Shape,
    **attributes: int,
) -> Value:
    result = x.builder.op(op_type, operands, x.dtype, tuple(shape), **attributes)
    return result.transpose(*order).quantized(x.quantization)


def _unordered(items: Sequence[int], order: Shape) -> Shape:
    """One item for each axis of a transpose's result, rearranged for its operand."""
    return tuple(items[axis] for axis in np.argsort(order))


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
