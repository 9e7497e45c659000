"""Rules for elementwise operators, which also compute shapes and indices."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.rows.axes import broadcasting, reduced
from dinfer.ir.dialects.rows.sizes import (
    BATCH,
    Kind,
    Size,
    derived,
    is_natural,
    kind_of,
    product,
    quotient,
    to_real,
    to_whole,
    unknown,
    varies,
)
from dinfer.ir.dialects.rows.trace import Rule, Site
from dinfer.ir.dialects.rows.values import Index, Value, known, of_items


def _least(size: Size) -> Size:
    """A bound from below, for a batch of at least one row."""
    width = quotient(size, BATCH) if varies(size) else None
    return width if width is not None and is_natural(width) else size


def _less(a: Size, b: Size) -> Size | None:
    return 1 if is_natural(_least(b) - a - 1) else 0 if is_natural(_least(a) - b) or a == b else None


def _equal(a: Size, b: Size) -> Size | None:
    return 1 if a == b else 0 if _less(a, b) or _less(b, a) else None


def _divide(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    return quotient(a, b)


def _remainder(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a % b
    return None if quotient(a, b) is None else 0


def _either(choose: Callable[[Size, Size], tuple[Size, Size]]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: None if (less := _less(a, b)) is None else choose(a, b)[0 if less else 1]


# On integers. None where the result is not known.
_OPERATIONS: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "floor_divide": _divide,
    "remainder": _remainder,
    "floor_remainder": _remainder,
    "negative": lambda a: a * -1,
    "absolute": lambda a: a if is_natural(a) else None,
    "minimum": _either(lambda a, b: (a, b)),
    "maximum": _either(lambda a, b: (b, a)),
    "equal": _equal,
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "not": lambda a: _equal(a, 0),
    "where": lambda condition, a, b: a if condition == 1 or a == b else b if condition == 0 else None,
}
_KEEP_NATURAL = set("divide floor_divide remainder floor_remainder minimum maximum where".split())


def _item(operation: str, *operands: Size) -> Size:
    kind = min(map(kind_of, operands))
    if operation not in _OPERATIONS:
        return unknown(Kind.REAL, any(map(varies, operands)))
    if kind != Kind.REAL and (result := _OPERATIONS[operation](*operands)) is not None:
        return result
    return derived(operation, *operands, kind=kind if operation in _KEEP_NATURAL else min(kind, Kind.WHOLE))


def _scalar(value: Value) -> Size | None:
    """Its one element, if that is a natural number and the same for any batch."""
    return value.items.item() if value.items is not None and value.items.size == 1 and value.index else None


def _index(operation: str, values: Sequence[Value]) -> Index | None:
    if len(values) != 2 or any(value.index and value.index.column is not None for value in values):
        return None
    first, second = values
    if operation == "add" and (a := first.index) and (b := second.index):
        return Index(a.limit + b.limit - 1, a.alike and b.alike, a.stride + b.stride)
    if operation == "multiply":
        for index, factor in ((first.index, _scalar(second)), (second.index, _scalar(first))):
            if index and factor is not None:
                return Index((index.limit - 1) * factor + 1, index.alike, index.stride * factor)
    if operation == "floor_remainder" and not first.flaw and (divisor := _scalar(second)) is not None:
        return Index(divisor, alike=first.axis is None)
    if first.index and second.index and (first.flaw or second.flaw):  # of which only the shape can serve
        return Index(unknown(), alike=False, stride=unknown())
    return None


def elementwise(operation: str = "") -> Rule:
    """`operation` says what it does to integers, if that is worth following."""

    def rule(site: Site) -> Value:
        values = site.values()
        arrays = [value.items for value in values if value.items is not None]
        if len(arrays) == len(values):
            name = operation if len(values) == 2 or operation not in ("minimum", "maximum") else ""
            return of_items(np.frompyfunc(lambda *items: _item(name, *items), len(arrays), 1)(*arrays))
        index = _index(operation, values)
        result = broadcasting(values if index else [value.as_data() for value in values])
        return replace(result, index=index) if index else result

    return rule


def cast(site: Site, dtype: np.dtype[np.generic] | None) -> Value:
    value, name = site.value(0), "" if dtype is None else dtype.name
    if value.items is not None:
        conversions: dict[str, Callable[[Size], Size]] = {
            **dict.fromkeys(("int32", "int64"), to_whole),
            **dict.fromkeys(("float32", "float64"), to_real),
            "bool": lambda item: _item("not", _item("not", item)),
        }
        return of_items(np.frompyfunc(conversions.get(name, lambda x: _item("", x)), 1, 1)(value.items))
    return value if name in ("int32", "int64") else value.as_data().bare


def multiplied_out(value: Value, axes: Sequence[int], keep: bool) -> Value:
    """A reduction by product, with which a model counts elements."""
    if value.items is None or value.rank != 1 or not axes or Kind.REAL in map(kind_of, value.items):
        return reduced(value.as_data(), axes, keep)
    return of_items([product(value.items)] if keep else product(value.items))


def position_of_extreme(value: Value, axis: int, keep: bool) -> Value:
    return replace(reduced(value, [axis], keep), index=Index(value.dims[axis], alike=value.axis is None))


def number_range(start: Size, end: Size, step: Size) -> Value:
    whole = Kind.REAL not in map(kind_of, (start, end, step))
    if (numbers := known([start, end, step])) and len(items := range(*numbers)) <= 8:
        return of_items(list(items))
    if not any(map(varies, (start, end, step))):
        length = derived("range", start, end, step)
        if numbers:
            length = len(range(*numbers))
        elif whole and step == 1 and is_natural(end - start):
            length = end - start
        natural = is_natural(start) and is_natural(step)
        return Value((length,), index=Index(end, alike=True) if whole and natural else None)
    count = quotient(end, step) if whole and start == 0 and is_natural(step) and not varies(step) else None
    # Any other range has a length that Value refuses.
    value = Value((unknown(varies=True) if count is None else count,))
    return replace(value, index=Index((value.width - 1) * step + 1, True, value.width * step))
