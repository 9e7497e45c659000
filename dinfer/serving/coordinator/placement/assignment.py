"""Chooses the workers for a plan's stages: those that run already, or new ones. It starts nothing."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from dinfer.serving.coordinator.placement.resources import CPU, MEMORY, Order, Resources, covers, less, plus


class Tenancy(NamedTuple):
    """What one plan takes of one worker."""

    model: str
    stage: int
    memory_bytes: int = 0
    memory_limit: int | None = None


class Rentable(Protocol):
    @property
    def order(self) -> Order: ...

    @property
    def node(self) -> str: ...

    @property
    def tenancies(self) -> Collection[Tenancy]: ...


Seat = TypeVar("Seat", bound=Rentable)


@dataclass(frozen=True)
class Want:
    """The replicas of one stage."""

    order: Order
    tenancy: Tenancy
    least: int = 1
    most: int = 1
    """Those past the least are left out where there is no room."""
    near_previous: bool = False
    may_reserve_cores: bool = True
    """False if the user has said how many it asks for."""
    alone: bool = False
    """Whether it is better off on a new worker than with other models."""


@dataclass
class Seating(Generic[Seat]):
    stages: list[list[Seat | Order]]
    evicted: list[Seat] = field(default_factory=list)
    """Idle ones, which must stop so that new ones get their resources."""
    unmet: list[Order] = field(default_factory=list)
    """Those of the orders for which no node has room."""


def memory_held(tenancies: Collection[Tenancy]) -> int:
    return sum(tenancy.memory_bytes for tenancy in tenancies)


def fit_together(tenancies: Collection[Tenancy]) -> bool:
    held = memory_held(tenancies)
    return len(tenancies) < 2 or all(held <= (tenancy.memory_limit or held) for tenancy in tenancies)


def choose_seats(
    wants: Sequence[Want],
    seats: Sequence[Seat],
    free: Mapping[str, Resources],
    beside: str = "",
    barred: Mapping[str, Collection[str]] | None = None,
    own: Sequence[Seat] = (),
) -> Seating[Seat]:
    """`free` is by node. `beside` is the node of whatever comes before the first stage.

    `barred` has the nodes that cannot run each backend, and `own` the seats that the plan has already.
    No two replicas get the same worker, nor the same node if another will do.
    Each stage gets its least before any gets more.
    """
    chooser, seating = _Chooser(seats, free, barred or {}, own), Seating[Seat]([[] for _ in wants])
    turns = [(turn >= want.least, turn, i) for i, want in enumerate(wants) for turn in range(want.most)]
    for optional, turn, index in sorted(turns):
        want, before = wants[index], seating.stages[index - 1] if index else []
        near = (before[turn % len(before)].node if before else beside) if want.near_previous else ""
        follower = next((each for each in wants[index + 1 : index + 2] if each.near_previous), None)
        if found := chooser.choose(want, near, follower):
            seating.stages[index].append(found)
            chooser.replicas[want.tenancy[:2], found.node] += 1
        elif not optional:
            seating.stages[index].append(want.order)
            seating.unmet.append(want.order)
    seating.evicted = chooser.evicted
    return seating


class _Chooser(Generic[Seat]):
    def __init__(
        self,
        seats: Sequence[Seat],
        free: Mapping[str, Resources],
        barred: Mapping[str, Collection[str]],
        own: Sequence[Seat],
    ) -> None:
        self.evicted: list[Seat] = []
        self.replicas = Counter((tenancy[:2], seat.node) for seat in own for tenancy in seat.tenancies)
        """By model and stage, and node."""
        self._open, self._free, self._barred = list(seats), dict(free), barred
        self._workers = Counter(seat.node for seat in (*seats, *own))

    def choose(self, want: Want, near: str, follower: Want | None) -> Seat | Order | None:
        order, tenancy, stage = want.order, want.tenancy, want.tenancy[:2]
        roomy = [
            seat
            for seat in self._open
            if (seat.order.choice, seat.order.needs) == (order.choice, order.needs)
            and fit_together([*seat.tenancies, tenancy])
        ]
        # One with another version of this stage may have the weights.
        roomy.sort(
            key=lambda s: (
                all(t[:2] != stage for t in s.tenancies),
                self.replicas[stage, s.node],
                len(s.tenancies),
            )
        )
        fit = [node for node in self._free if node not in self._barred.get(order.choice.name, ())]
        suited = [s for s in roomy if _has_reserved(s, order) and not (want.alone and s.tenancies)]
        if close := [seat for seat in suited if near in ("", seat.node)]:
            return self._take(close[0])
        if near in fit and self._has_room(near, order.resources):
            return self._start(order, near)
        if suited:
            return self._take(suited[0])
        if nodes := [node for node in fit if self._has_room(node, order.resources)]:
            started = self._start(order, min(nodes, key=lambda node: self._rank(node, want, follower)))
            return started if follower or order.resources or len(self._free) > 1 else order
        # With all devices taken, a reservation is less to lose than the model.
        no_device = not any(self._has_room(node, order.needs) for node in fit)
        return self._take(roomy[0]) if roomy and no_device else None

    def _take(self, seat: Seat) -> Seat:
        self._open.remove(seat)
        return seat

    def _idle_on(self, node: str) -> list[Seat]:
        return [seat for seat in self._open if seat.node == node and not seat.tenancies]

    def _has_room(self, node: str, need: Resources) -> bool:
        free = self._free[node]
        for seat in self._idle_on(node):
            free = plus(free, seat.order.resources)
        return covers(free, need)

    def _rank(self, node: str, want: Want, follower: Want | None) -> tuple[int, ...]:
        """A node with no CPU is a head that wants no work."""
        order, twins = want.order, self.replicas[want.tenancy[:2], node]
        both = plus(order.resources, follower.order.resources if follower else {})
        evicts = not covers(self._free[node], order.resources)
        return not self._has_room(node, both), evicts, CPU not in self._free[node], twins, self._workers[node]

    def _start(self, order: Order, node: str) -> Order:
        for seat in self._idle_on(node):
            short = (n for n, amount in order.resources.items() if not covers(self._free[node], {n: amount}))
            if not seat.order.resources.keys().isdisjoint(short):
                self.evicted.append(self._take(seat))
                self._free[node] = plus(self._free[node], seat.order.resources)
                self._workers[node] -= 1
        self._free[node] = less(self._free[node], order.resources)
        self._workers[node] += 1
        return replace(order, node=node)


def _has_reserved(seat: Rentable, order: Order) -> bool:
    """So one that was started for the planner's questions, on whatever node, takes no large stage."""
    wanted = order.reserved.get(MEMORY, 0)
    return not wanted or seat.order.reserved.get(MEMORY, 0) - memory_held(seat.tenancies) >= wanted
