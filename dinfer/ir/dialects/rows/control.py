"""Rules for branches and loops. Every row takes the same path, so no row may have a say in it."""

from collections.abc import Callable, Sequence

import numpy as np

from dinfer.ir.dialects.rows.sizes import Kind, Size, kind_of, unknown, varies
from dinfer.ir.dialects.rows.trace import Site
from dinfer.ir.dialects.rows.values import Unproven, Value, of_items

_UNLIKE_PATHS = "has paths that leave the batch in unlike places"


def check_condition(value: Value) -> None:
    if not value.is_shared:
        raise Unproven("takes one path for the whole batch, which the batch decides")


def branch(site: Site, bodies: Sequence[str], inputs: Sequence[Value]) -> list[Value]:
    """The first operand chooses the first of `bodies` if it is true, or else the second."""
    check_condition(condition := site.value(0))
    if condition.items is not None and isinstance(choice := condition.items.item(), int):
        return site.run(bodies[0 if choice else 1], inputs)
    first, second = (site.run(body, inputs) for body in bodies)
    return [_either(a, b, set()) for a, b in zip(first, second, strict=True)]


def settle(start: Sequence[Value], step: Callable[[list[Value]], Sequence[Value]]) -> list[Value]:
    """What holds for a loop's variables after any number of steps. The last step is taken from that."""
    values = [_either(value, value, set()) for value in start]
    loose: set[Size] = set()
    while True:  # each round but the last forgets something
        widened = [_either(old, new, loose) for old, new in zip(values, step(values), strict=True)]
        if list(map(_facts, widened)) == list(map(_facts, values)):
            return values
        values = widened


def _facts(value: Value) -> object:
    return value.shape, None if value.items is None else value.items.tolist()


def _either(first: Value, second: Value, loose: set[Size]) -> Value:
    """What holds for both. The symbols in `loose` stand for any number of their kind, and it adds to them."""

    def merge(a: Size, b: Size, kind: Kind | None = None) -> Size:
        kind = min(kind_of(a), kind_of(b), Kind.WHOLE) if kind is None else kind
        if a == b or (a in loose and kind_of(a) <= kind and varies(a) >= varies(b)):
            return a
        loose.add(size := unknown(kind, varies(a) or varies(b)))
        return size

    if first.items is not None and second.items is not None and first.shape == second.shape:
        return of_items(np.frompyfunc(merge, 2, 1)(first.items, second.items))
    if first.as_data().axis != second.as_data().axis:
        raise Unproven(_UNLIKE_PATHS)
    same_rank = first.shape is not None and second.shape is not None and first.rank == second.rank
    if first.axis is not None and not (
        same_rank and (first.outer, first.width) == (second.outer, second.width)
    ):
        raise Unproven(_UNLIKE_PATHS)
    if not same_rank:
        return Value(None)
    shape = tuple(merge(a, b, Kind.NATURAL) for a, b in zip(first.dims, second.dims, strict=True))
    return Value(shape, first.outer)
