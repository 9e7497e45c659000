"""Which node a worker is best off on. A stage's replicas keep apart, and then the nodes fill evenly."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from dinfer.serving.coordinator.placement.assignment import Rentable
from dinfer.serving.coordinator.placement.resources import CPU, Cluster, covers

Seat = TypeVar("Seat", bound=Rentable)


def home_for(seat: Seat, seats: Collection[Seat], cluster: Cluster) -> str:
    """For the successor of a lost worker: its own node if that answers, and none if none has room."""
    if seat.node in cluster.nodes and seat.node not in cluster.barred.get(seat.order.choice.name, {}):
        return seat.node
    crowding = _Crowding(seat, seats)
    nodes = _open_nodes(seat, cluster)
    return min(nodes, key=lambda node: (CPU not in cluster.nodes[node].total, crowding(node)), default="")


def best_move(movable: Iterable[Seat], seats: Collection[Seat], cluster: Cluster) -> tuple[Seat, str] | None:
    """Each move lessens the crowding, so they come to an end."""
    moves = []
    for seat in movable:
        crowding = _Crowding(seat, seats)
        moves += [
            (crowding(node), tuple(-count for count in crowding(seat.node)), seat, node)
            for node in _open_nodes(seat, cluster)
            if CPU in cluster.nodes[node].total and crowding(node) < crowding(seat.node)
        ]
    return min(moves, key=lambda move: move[:2])[2:] if moves else None


def _open_nodes(seat: Rentable, cluster: Cluster) -> list[str]:
    barred = cluster.barred.get(seat.order.choice.name, {})
    return [
        key
        for key, node in cluster.nodes.items()
        if key not in barred and covers(node.free, seat.order.resources)
    ]


class _Crowding:
    """For one seat, by node: the other replicas of its stages there, and all the other workers."""

    def __init__(self, seat: Seat, seats: Collection[Seat]) -> None:
        stages = {tenancy[:2] for tenancy in seat.tenancies}
        others = [other for other in seats if other is not seat]
        self._workers = Counter(other.node for other in others)
        self._twins = Counter(other.node for other in others if any(t[:2] in stages for t in other.tenancies))

    def __call__(self, node: str) -> tuple[int, int]:
        return self._twins[node], self._workers[node]
