"""Numbers that are not known until a request comes, as polynomials in symbols."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, reduce
from operator import mul
from typing import TypeAlias

_MOST_TERMS = _MOST_FACTORS = 16


class Kind(IntEnum):
    REAL = 0
    """A float. Arithmetic on it rounds, so it is never part of a larger polynomial."""
    WHOLE = 1
    NATURAL = 2


@dataclass(frozen=True, eq=False, slots=True)
class Symbol:
    kind: Kind
    varies: bool
    """Whether it may depend on the batch's size."""
    operation: Hashable = None
    operands: tuple["Size", ...] = ()


Term: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True, slots=True)
class Polynomial:
    terms: frozenset[tuple[Term, int]]

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = int | Polynomial


def _terms(size: Size) -> Iterable[tuple[Term, int]]:
    return size.terms if isinstance(size, Polynomial) else [((), size)]


def _sum(terms: Iterable[tuple[Term, int]]) -> Size:
    totals: Counter[Term] = Counter()
    for term, factor in terms:
        totals[tuple(sorted(term, key=id))] += factor
    left = {term: factor for term, factor in totals.items() if factor}
    if not any(left):
        return left.get((), 0)
    size = Polynomial(frozenset(left.items()))
    too_long = len(left) > _MOST_TERMS or max(map(len, left)) > _MOST_FACTORS
    return unknown(kind_of(size), varies(size)) if too_long else size


def _of(symbol: Symbol) -> Polynomial:
    return Polynomial(frozenset([((symbol,), 1)]))


def _origin(size: Size, operation: str) -> tuple[Size, ...]:
    """The operands, if it is just the result of that operation."""
    match list(_terms(size)):
        case [((symbol,), 1)] if symbol.operation == operation:
            return tuple(symbol.operands)
    return ()


def unknown(kind: Kind = Kind.NATURAL, varies: bool = False) -> Size:
    return _of(Symbol(kind, varies))


BATCH = unknown(varies=True)


@lru_cache(maxsize=4096)
def derived(operation: Hashable, *operands: Size, kind: Kind = Kind.NATURAL) -> Size:
    """A function that is not followed. It has the same symbol wherever it has the same operands."""
    return _of(Symbol(kind, any(map(varies, operands)), operation, operands))


def varies(size: Size) -> bool:
    return isinstance(size, Polynomial) and any(symbol.varies for term, _ in size.terms for symbol in term)


def kind_of(size: Size) -> Kind:
    kinds = [symbol.kind for term, _ in _terms(size) for symbol in term]
    return min([*kinds, Kind.WHOLE if any(factor < 0 for _, factor in _terms(size)) else Kind.NATURAL])


def is_natural(size: Size) -> bool:
    return kind_of(size) == Kind.NATURAL


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, 1)


def to_real(size: Size) -> Size:
    return size if kind_of(size) == Kind.REAL else derived("real", size, kind=Kind.REAL)


def to_whole(size: Size) -> Size:
    if kind_of(size) != Kind.REAL:
        return size
    return (_origin(size, "real") or [derived("whole", size, kind=Kind.WHOLE)])[0]


def at_most(limit: Size, *operands: Size) -> Size:
    """The length of a slice that would have `limit` elements if its tensor were long enough."""
    return 1 if limit == 1 else derived("at most", limit, *operands)


def _members(size: Size) -> frozenset[Size]:
    return frozenset(_origin(size, "broadcast") or [size])


def broadcast(first: Size, second: Size) -> Size:
    """Of two dimensions that are equal, unless one is 1."""
    if first == second or second == 1:
        return first
    if first == 1 or isinstance(second, int):
        return second
    if isinstance(first, int):
        return first
    members = _members(first) | _members(second)
    bounds = {member: _origin(member, "at most")[:1] for member in members}
    kept = [member for member, bound in bounds.items() if not bound or not _members(bound[0]) <= members]
    return kept[0] if len(kept) == 1 else derived("broadcast", *sorted(kept, key=hash))


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is sure to be a whole number."""
    if divisor == 0:
        return None
    if size == divisor:
        return 1
    (symbols, number), *others = _terms(divisor)
    if others:
        return _quotient_by_sum(size, divisor)
    total: Size = 0
    for term, factor in _terms(size):
        left = [_of(symbol) for symbol in term]
        extra: list[Size] = []
        for part in map(_of, symbols):
            # A broadcast dimension is a multiple of each that went into it.
            multiples = [part] if part in left else [s for s in left if _members(part) <= _members(s)]
            if not multiples:
                return None
            left.remove(multiples[0])
            extra.append(1 if multiples[0] == part else derived("quotient", multiples[0], part))
        if factor % number:
            return None
        total += product([factor // number, *left, *extra])
    return total


def _quotient_by_sum(size: Size, divisor: Size) -> Size | None:
    """It finds only a quotient of one term."""
    first = _sum([next(iter(_terms(divisor)))])
    guesses = (quotient(_sum([term]), first) for term in _terms(size))
    return next((guess for guess in guesses if guess is not None and guess * divisor == size), None)


def fits(size: Size, limit: Size) -> bool:
    """Whether it is sure to be no more than `limit`."""
    if is_natural(limit - size) or _members(size) <= _members(limit):
        return True
    return any(fits(bound, limit) for bound in _origin(size, "at most")[:1])
