"""Rules for operators that move elements about."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.rows.axes import along, broadcasting, mapped
from dinfer.ir.dialects.rows.sizes import Size, at_most, derived, is_natural, product, quotient, varies
from dinfer.ir.dialects.rows.values import (
    ACROSS_ROWS,
    BY_PLACE,
    BY_SIZE,
    MOST_ITEMS,
    REGROUPS,
    Index,
    Unproven,
    Value,
    check_fixed,
    known,
    of_items,
    per_row,
)

END = 10**9
"""A slice that ends here or later goes to the end. No converter writes less for that than tf2onnx."""


def _moved(source: Value, result: Value) -> Value:
    """`result` holds elements of `source`, each in its own row."""
    if source.items is not None:
        source.as_data()
    if source.index and source.index.column is not None:
        raise Unproven(BY_PLACE)
    return replace(result, index=source.index) if source.index else result


def reshape(value: Value, target: Sequence[Size]) -> Value:
    """One size may be -1."""
    shape = list(target)
    if -1 in shape:
        rest = product(size for size in shape if size != -1)
        if value.shape is None and not varies(rest):
            return Value(None)
        total = product(value.dims)
        if varies(total) and varies(rest):
            total, rest = per_row(total), per_row(rest)
        size = quotient(total, rest)
        if size is None and varies(total):
            raise Unproven(REGROUPS)
        shape[shape.index(-1)] = derived("quotient", total, rest) if size is None else size
    if value.items is not None and (numbers := known(shape)) is not None:
        return of_items(value.items.reshape(numbers))
    result = Value(tuple(shape))
    if (value.axis is None) != (result.axis is None):
        raise Unproven("fits only one size of batch" if result.axis is None else BY_SIZE)
    return _moved(value, result if value.axis is None else replace(result, outer=_outer(value, result)))


def _outer(source: Value, result: Value) -> Size:
    """In memory, the batch has a count of elements before it and a count after. A reshape must keep both."""
    assert source.axis is not None
    assert result.axis is not None
    outer = quotient(product(source.dims[: source.axis]) * source.outer, product(result.dims[: result.axis]))
    if outer is not None and quotient(result.width, outer) is not None:
        return outer
    if (inner := quotient(source.width, source.outer)) is not None:
        inner = quotient(
            inner * product(source.dims[source.axis + 1 :]), product(result.dims[result.axis + 1 :])
        )
    if inner is None or (outer := quotient(result.width, inner)) is None:
        raise Unproven(REGROUPS)
    return outer


def _with_shape(value: Value, shape: Sequence[Size]) -> Value:
    """It differs only by axes of size 1."""
    if value.items is not None:
        return reshape(value, shape)
    return _moved(value, Value(tuple(shape), value.outer))


def squeeze(value: Value, axes: Sequence[int]) -> Value:
    """With no axes, it drops all of size 1."""
    if not axes and value.axis is None and known(value.dims) is not None:
        axes = [axis for axis, size in enumerate(value.dims) if size == 1]
    elif not axes or value.axis in value.axes(axes):
        raise Unproven(BY_SIZE)
    return _with_shape(value, [size for axis, size in enumerate(value.dims) if axis not in value.axes(axes)])


def unsqueeze(value: Value, axes: Sequence[int]) -> Value:
    shape = list(value.dims)
    for axis in sorted(range(value.rank + len(axes))[axis] for axis in axes):
        shape.insert(axis, 1)
    return _with_shape(value, shape)


def transpose(value: Value, order: Sequence[int]) -> Value:
    if value.items is not None:
        return of_items(value.items.transpose(order))
    return _moved(value, mapped([(value, range(value.rank))], value.axes(order)))


def expand(value: Value, target: Sequence[Size]) -> Value:
    result = broadcasting([value, Value(tuple(target), value.outer if value.axis is not None else 1)])
    numbers = known(result.dims)
    if value.items is not None and numbers is not None and np.prod(numbers, dtype=object) <= MOST_ITEMS:
        return of_items(np.broadcast_to(value.items, numbers))
    return _moved(value, result)


def tile(value: Value, repeats: Sequence[Size]) -> Value:
    shape = tuple(size * count for size, count in zip(value.dims, repeats, strict=True))
    numbers = known(shape)
    if value.items is not None and numbers is not None and np.prod(numbers, dtype=object) <= MOST_ITEMS:
        return of_items(np.tile(value.items, known(repeats) or ()))
    return _moved(value, Value(shape, 1 if value.axis is None else value.outer * repeats[value.axis]))


def concatenate(values: Sequence[Value], axis: int) -> Value:
    (axis,), labels = values[0].axes([axis]), range(values[0].rank)
    arrays = [value.items for value in values if value.items is not None]
    if len(arrays) == len(values):
        return of_items(np.concatenate(arrays, axis))
    if any(value.axis == axis for value in values):
        raise Unproven(ACROSS_ROWS)
    length = sum(value.dims[axis] for value in values)
    result = mapped([(value, labels) for value in values], labels, sizes={axis: length})
    flawed = [place for place, value in enumerate(values) if value.flaw]
    if not flawed:
        return result
    # Coordinates, of which one is the row's place.
    place, index = flawed[0], values[flawed[0]].index
    if flawed[1:] or not index or index.column is not None or axis != labels[-1] or length != len(values):
        raise Unproven(values[place].flaw)
    if any(value.dims[axis] != 1 for value in values):
        raise Unproven(BY_PLACE)
    alike = all(value.index and value.index.alike for value in values)
    return replace(result, index=Index(index.limit, alike, index.stride, place))


def stack(values: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(value, [axis]) for value in values], axis)


def cut(value: Value, axis: int, start: Size, end: Size, step: Size = 1) -> Value:
    """A slice along one axis, as Python has it."""
    (axis,) = value.axes([axis])
    size = value.dims[axis]
    to_the_end = end == size or (isinstance(end, int) and end >= END)
    if start == 0 and step == 1 and to_the_end:
        return value
    if axis != value.axis:
        check_fixed([start, end, step])
    length = derived("slice", size, start, end, step)
    if numbers := known([size, start, end, step]):
        taken = range(numbers[0])[slice(*numbers[1:])]
        if value.items is not None:
            return of_items(value.items.take(np.array(taken, int), axis))
        length = len(taken)
    elif step == 1 and start == -1 and to_the_end:
        length = 1
    elif step == 1 and not to_the_end and is_natural(start) and is_natural(end - start):
        length = at_most(end - start, size, start)
    return _moved(value, along(value.bare, [axis], [length]))


def split(value: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    if value.items is not None and (numbers := known(lengths)):
        return [of_items(part) for part in np.split(value.items, np.cumsum(numbers[:-1], dtype=int), axis)]
    return [_moved(value, along(value.bare, [axis], [length])) for length in lengths]


def split_evenly(value: Value, axis: int, count: int) -> list[Value]:
    size = value.dims[axis]
    even = quotient(size, count)
    return split(
        value, axis, [derived("part", size, count, n) if even is None else even for n in range(count)]
    )


def pad(value: Value, pads: Iterable[tuple[int, Size, Size]]) -> Value:
    """For each axis: what comes before and after."""
    changes = {
        axis: check_fixed([before, after]) for axis, before, after in pads if (before, after) != (0, 0)
    }
    return along(value, changes, [value.dims[axis] + sum(sides) for axis, sides in changes.items()])
