"""What is known of a tensor, for a batch of any size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dinfer.ir.dialects.rows.sizes import BATCH, Kind, Size, derived, is_natural, quotient, to_real, varies
from dinfer.ir.graph import Array

MOST_ITEMS = 64

ACROSS_ROWS = "works across the rows of a batch"
BY_PLACE = "makes a row depend on its place in the batch"
BY_SIZE = "makes a row depend on the size of the batch"
REGROUPS = "may regroup the rows of a batch"
NO_RULE = "is not known to keep the rows of a batch apart"
UNKNOWN_SHAPE = "has an operand whose shape cannot be followed"


class Unproven(Exception):
    """A row's answer may depend on the rest of its batch. The text has the layer as its subject."""


class Index(NamedTuple):
    """Each of a tensor's integers is `stride` times its row's place in the batch, plus an offset >= 0."""

    limit: Size
    """Every offset is less."""
    alike: bool
    """Whether every row has the same offsets."""
    stride: Size = 0
    column: int | None = None
    """If it holds coordinates: the only one, along the last axis, that has this limit and stride."""


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """With a batch axis, each row's elements depend on that row alone. Without, they depend on no row.

    The batch axis is the one whose size is a multiple of the batch's. It may have other axes merged into it,
    and is then laid out as [outer, batch, inner]. Only `items` and `index` can depend on more than that.
    """

    shape: tuple[Size, ...] | None
    """None if the rank is unknown, which only a tensor with no batch axis may have."""
    outer: Size = 1
    items: Array | None = None
    """The elements, as sizes, of a small tensor with no batch axis."""
    index: Index | None = None
    axis: int | None = field(init=False)

    def __post_init__(self) -> None:
        axes = [axis for axis, size in enumerate(self.shape or ()) if varies(size)]
        object.__setattr__(self, "axis", axes[0] if axes else None)
        if len(axes) > 1:
            raise Unproven(ACROSS_ROWS)
        if axes and self.dims[axes[0]] != BATCH:
            per_row(self.dims[axes[0]])

    @property
    def dims(self) -> tuple[Size, ...]:
        if self.shape is None:
            raise Unproven(UNKNOWN_SHAPE)
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def width(self) -> Size:
        """How many places each row has along the batch axis."""
        assert self.axis is not None
        return per_row(self.dims[self.axis])

    @property
    def flaw(self) -> str:
        """Why its elements may serve as sizes or indices, but not as data."""
        if self.items is not None and any(map(varies, self.items.flat)):
            return BY_SIZE
        return BY_PLACE if self.index and self.index.stride != 0 else ""

    @property
    def is_shared(self) -> bool:
        """Whether it is the same for any batch."""
        return self.axis is None and not self.flaw

    @property
    def bare(self) -> "Value":
        """Less all that is known of its elements."""
        return Value(self.shape, self.outer)

    def as_data(self) -> "Value":
        if flaw := self.flaw:
            raise Unproven(flaw)
        return self

    def axes(self, axes: Iterable[int]) -> list[int]:
        """Counted from the front."""
        return [range(self.rank)[axis] for axis in axes]


def check_fixed(sizes: Iterable[Size]) -> list[Size]:
    """For sizes that may not depend on the batch's."""
    if any(map(varies, sizes := list(sizes))):
        raise Unproven(BY_SIZE)
    return sizes


def per_row(size: Size) -> Size:
    width = quotient(size, BATCH)
    if width is None or varies(width):
        raise Unproven(BY_SIZE)
    return width


def of_items(items: Array | Sequence[Size] | Size) -> Value:
    array = np.asarray(items, object)
    if array.size > MOST_ITEMS:
        check_fixed(array.flat)
        return Value(array.shape)
    sizes = list(array.flat)
    index = None
    if sizes and all(is_natural(size) and not varies(size) for size in sizes):
        known = all(isinstance(size, int) for size in sizes)
        index = Index((max(sizes) if known else sum(sizes)) + 1, alike=True)
    return Value(array.shape, items=array, index=index)


def of_constant(array: Array) -> Value:
    if array.size > MOST_ITEMS:
        natural = array.dtype.kind == "i" and array.min() >= 0
        return Value(array.shape, index=Index(int(array.max()) + 1, alike=True) if natural else None)
    items = [real(x) if isinstance(x, float) else int(x) for x in array.ravel().tolist()]
    return of_items(np.array(items, object).reshape(array.shape))


def real(number: float) -> Size:
    return to_real(int(number)) if float(number).is_integer() else derived(number, kind=Kind.REAL)


def known(sizes: Iterable[Size]) -> list[int] | None:
    sizes = list(sizes)
    numbers = [size for size in sizes if isinstance(size, int)]
    return numbers if len(numbers) == len(sizes) else None
