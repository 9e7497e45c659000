"""Rules for operators that are told by what they do with each axis, as in an Einsum's equation."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from dinfer.ir.dialects.rows.sizes import Size, broadcast, derived, quotient, unknown
from dinfer.ir.dialects.rows.trace import Rule, Site
from dinfer.ir.dialects.rows.values import (
    ACROSS_ROWS,
    BY_PLACE,
    REGROUPS,
    Unproven,
    Value,
    check_fixed,
    known,
)

AxisLabels: TypeAlias = Sequence[Hashable]
Labelled: TypeAlias = tuple[Value, AxisLabels]


def mapped(
    operands: Iterable[Labelled],
    result: AxisLabels,
    across: Collection[Hashable] = (),
    sizes: Mapping[Hashable, Size] | None = None,
) -> Value:
    """The result of work that is done apart for each index of the result's axes, but for those in `across`.

    Axes with one label broadcast together. `sizes` has those of the result's that no operand gives.
    """
    pairs = [(value, list(zip(labels, value.dims, strict=True))) for value, labels in operands]
    batched = [(value, axes[value.axis][0]) for value, axes in pairs if value.axis is not None]
    found: dict[Hashable, Size] = {}
    for _, axes in pairs:
        for label, size in axes:
            if not batched or label != batched[0][1]:
                found[label] = broadcast(found.get(label, 1), size)
    found.update(sizes or {})
    outer: Size = 1
    if batched:
        first, batch = batched[0]
        kept = list(result).count(batch) == 1 and batch not in across and batch not in found
        if not kept or any(label != batch for _, label in batched):
            raise Unproven(ACROSS_ROWS)
        for value, axes in pairs:
            if value.axis is not None:
                check_same_layout(first, value)
            if any(label == batch and size != 1 and n != value.axis for n, (label, size) in enumerate(axes)):
                raise Unproven(BY_PLACE)
        found[batch], outer = first.dims[first.axis or 0], first.outer
    return Value(tuple(found[label] if label in found else unknown() for label in result), outer)


def check_same_layout(first: Value, second: Value) -> None:
    """The engine sees to it that their batch axes are equally long."""
    if first.outer == second.outer:
        differing = first.width, second.width
    elif (inner := quotient(first.width, first.outer)) and inner == quotient(second.width, second.outer):
        differing = first.outer, second.outer
    else:
        raise Unproven(REGROUPS)
    if differing[0] != differing[1] and known(differing):
        raise Unproven(REGROUPS)


def from_the_end(rank: int) -> range:
    return range(-rank, 0)


def broadcasting(values: Sequence[Value], across: Collection[int] = ()) -> Value:
    """`across` counts from the end."""
    labels = from_the_end(max(value.rank for value in values))
    return mapped([(value, from_the_end(value.rank)) for value in values], labels, across)


def along(value: Value, axes: Iterable[int], sizes: Iterable[Size] | None = None) -> Value:
    """The result of work along `axes`, which leaves them with `sizes` or as they were."""
    axes, shape = value.axes(axes), list(value.as_data().dims)
    if value.axis in axes:
        raise Unproven(ACROSS_ROWS)
    if sizes is not None:
        for axis, size in zip(axes, check_fixed(sizes), strict=True):
            shape[axis] = size
    return Value(tuple(shape), value.outer)


def reduced(value: Value, axes: Iterable[int], keep: bool) -> Value:
    axes = value.axes(axes)
    kept = along(value, axes, [1] * len(axes))
    return kept if keep else Value(tuple(s for n, s in enumerate(kept.dims) if n not in axes), kept.outer)


def by_first_axis(value: Value, sizes: Iterable[Size]) -> Value:
    """The result of work on each index of the first axis, as on images. `sizes` are its other dimensions."""
    return Value((along(value, range(1, value.rank)).dims[0], *check_fixed(sizes)), value.outer)


def windows(size: Size, span: Size, stride: int, padding: Size) -> Size:
    """How many fit along an axis."""
    room = size + padding - span
    if stride < 2:
        return room + 1
    return room // stride + 1 if isinstance(room, int) else derived("windows", room, stride)


def block_sizes(sizes: Sequence[Size], depth: Size, block: int, to_depth: bool) -> tuple[list[Size], Size]:
    """An image's, once square blocks have moved to its depth or from there."""
    if to_depth:
        return [windows(size, block, block, 0) for size in sizes], depth * block**2
    return [size * block for size in sizes], quotient(depth, block**2) or unknown()


def labels_of(term: str, rank: int) -> list[Hashable]:
    """`...` stands for any axes that broadcast, and `*` for any that do not hold the batch."""
    head, rest, tail = term.partition("*" if "*" in term else "...")
    count = rank - len(head) - len(tail) if rest else 0
    return [*head, *((n if rest == "..." else f"*{n}") for n in from_the_end(count)), *tail]


def follow(site: Site, equation: str, **sizes: Size) -> list[Value]:
    """`equation` is as an Einsum's, but only a small letter or `...` may be the batch axis.

    An operand that has no term must be the same for any batch. A result's `1` is that size.
    """
    terms, results = (side.split(",") for side in equation.replace(" ", "").split("->"))
    operands = [
        (site.data(place), labels_of(term, len(site.shape(place))))
        for place, term in enumerate(terms)
        if term and site.has(place)
    ]
    used = {label for _, labels in operands for label in labels}
    across = {label for label in used if isinstance(label, str) and not label.islower()}
    dots = sum(isinstance(label, int) for label in used)
    stars = sum(isinstance(label, str) and label.startswith("*") for label in used)
    given: dict[Hashable, Size] = {"1": 1}
    given.update(sizes.items())
    ranks = [len(term.replace("...", "." * dots).replace("*", "." * stars)) for term in results]
    return [mapped(operands, labels_of(t, n), across, given) for t, n in zip(results, ranks, strict=True)]


def equation(text: str) -> Rule:
    return lambda site: follow(site, text)


def matrix_product(left: Value, right: Value, flip_left: bool = False, flip_right: bool = False) -> Value:
    """As NumPy's matmul. A flip swaps an operand's last two axes first."""
    first = "k" if left.rank == 1 else "...km" if flip_left else "...mk"
    second = "k" if right.rank == 1 else "...nk" if flip_right else "...kn"
    result = [*from_the_end(max(left.rank, right.rank) - 2), *(c for c in "mn" if c in first + second)]
    return mapped([(left, labels_of(first, left.rank)), (right, labels_of(second, right.rank))], result)
