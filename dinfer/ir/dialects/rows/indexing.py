"""Rules for operators that read or write at computed indices.

Along the batch axis, a row may use only indices that are proven to be its own. Those are its place times the
row's width, plus an offset that is either less than the width, or the same in every row: were that too
large, the last row's would be out of range, and the batch would fail.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.rows.axes import Labelled, mapped
from dinfer.ir.dialects.rows.sizes import fits
from dinfer.ir.dialects.rows.values import UNKNOWN_SHAPE, Unproven, Value, known, of_items

OTHER_ROWS = "may index other rows of the batch"


def _own_rows(data: Value, indices: Value, column: int | None) -> Value:
    """The data as one row's indices see it."""
    index = indices.index
    if not index or index.column != column or data.outer != 1 or index.stride != data.width:
        raise Unproven(OTHER_ROWS)
    if not index.alike and not fits(index.limit, data.width):
        raise Unproven(OTHER_ROWS)
    return Value(tuple(1 if axis == data.axis else size for axis, size in enumerate(data.dims)))


def _labels(name: str, axes: range, batch_dims: int) -> list[Hashable]:
    return [axis if axis < batch_dims else (name, axis) for axis in axes]


def gather(data: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    (axis,) = data.axes([axis])
    numbers = None if indices.items is None or batch_dims else known(indices.items.flat)
    if data.items is not None and numbers is not None:
        return of_items(data.items.take(np.array(numbers, int).reshape(known(indices.dims)), axis))
    source = data.as_data()
    if data.axis == axis:
        source = _own_rows(data, indices, None)
    else:
        indices.as_data()
    own, given = _labels("data", range(data.rank), batch_dims), _labels("at", range(indices.rank), batch_dims)
    result = mapped([(source, own), (indices, given)], [*own[:axis], *given[batch_dims:], *own[axis + 1 :]])
    if data.index and data.axis is None:
        alike = data.index.alike and (indices.axis is None or bool(indices.index and indices.index.alike))
        return replace(result, index=data.index._replace(alike=alike))
    return result


def _at_coordinates(data: Value, indices: Value, batch_dims: int) -> tuple[list[Labelled], list[Hashable]]:
    """The labelled operands, and the labels of the elements that they select."""
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise Unproven(UNKNOWN_SHAPE)
    source = data.as_data()
    if data.axis is not None and batch_dims <= data.axis < batch_dims + depth:
        source = _own_rows(data, indices, data.axis - batch_dims if depth > 1 else None)
    else:
        indices.as_data()
    own, given = _labels("data", range(data.rank), batch_dims), _labels("at", range(indices.rank), batch_dims)
    return [(source, own), (indices, given)], [*given[:-1], *own[batch_dims + depth :]]


def gather_nd(data: Value, indices: Value, batch_dims: int = 0) -> Value:
    return mapped(*_at_coordinates(data, indices, batch_dims))


def scatter_nd(data: Value, indices: Value, updates: Value) -> Value:
    operands, selected = _at_coordinates(data, indices, 0)
    by_own_rows = operands[0][0] is not data
    written = mapped([*operands, (updates.as_data(), selected)], selected)
    if not by_own_rows and (indices.axis is not None or (written.axis is None) != (data.axis is None)):
        raise Unproven(OTHER_ROWS)
    return data.bare


def at_elements(data: Value, indices: Value, axis: int, *updates: Value) -> Value:
    """Reads, or else writes, with an index along `axis` for each element. No axis broadcasts."""
    (axis,), labels = data.axes([axis]), range(data.rank)
    if any(value.axis != data.axis for value in (indices, *updates)) and (updates or data.axis is not None):
        raise Unproven(OTHER_ROWS)
    if data.axis is not None and data.width != indices.width:
        raise Unproven(OTHER_ROWS)
    own = [label if label != axis else "data" for label in labels]
    mapped([(data, own), *((value, labels) for value in (indices, *updates))], labels)
    return (data if updates else indices).bare
