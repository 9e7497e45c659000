"""Which node a worker is best off on. A stage's replicas keep apart, and then the nodes fill evenly."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Generic

from dinfer.serving.coordinator.placement.assignment import Worker
from dinfer.serving.coordinator.placement.resources import CPU, Cluster, WorkerSpec, covers


def homes_for(
    lost: Collection[Worker], workers: Collection[Worker], cluster: Cluster, beside: bool = False
) -> Iterator[tuple[Worker, str]]:
    """For each successor: its own node if that answers, and none if none has room.

    With `beside`, those that they succeed still hold their resources.
    """
    if not lost:
        return
    crowding = _Crowding(workers)
    for worker in lost:
        home = worker.node
        is_gone = home not in cluster.nodes or home in cluster.barred.get(worker.spec.choice.name, {})
        if is_gone or (beside and not covers(cluster.nodes[home].free, worker.spec.resources)):
            twins = crowding.twins(worker)
            ranked = (
                (CPU not in cluster.nodes[n].total, twins[n], crowding.counts[n], n)
                for n in _open(worker.spec, cluster)
            )
            home = min(ranked, default=("",))[-1]
            crowding.nodes[worker] = home
            crowding.counts[home] += 1
        yield worker, home


def best_move(
    movable: Iterable[Worker], workers: Collection[Worker], cluster: Cluster
) -> tuple[Worker, str] | None:
    """Each move lessens the crowding, so they come to an end."""
    crowding, moves = _Crowding(workers), []
    counts, emptiest = crowding.counts, dict[object, list[str]]()
    for worker in movable:
        kind = worker.spec.choice.name, *worker.spec.resources.items()
        if kind not in emptiest:
            with_cpu = (node for node in _open(worker.spec, cluster) if CPU in cluster.nodes[node].total)
            emptiest[kind] = sorted(with_cpu, key=counts.__getitem__)
        twins = crowding.twins(worker)
        if node := min(emptiest[kind], key=twins.__getitem__, default=None):
            there, here = (twins[node], counts[node]), (twins[worker.node] - 1, counts[worker.node] - 1)
            if there < here:
                moves.append((there, (-here[0], -here[1]), worker, node))
    return min(moves, key=lambda move: move[:2])[2:] if moves else None


def _open(spec: WorkerSpec, cluster: Cluster) -> list[str]:
    barred, need = cluster.barred.get(spec.choice.name, {}), spec.resources
    return [key for key, node in cluster.nodes.items() if key not in barred and covers(node.free, need)]


class _Crowding(Generic[Worker]):
    def __init__(self, workers: Collection[Worker]) -> None:
        self.nodes = {worker: worker.node for worker in workers}
        self.counts = Counter(self.nodes.values())
        self._stages = {worker: {usage[:2] for usage in worker.usages} for worker in workers}
        self._holders: dict[object, set[Worker]] = defaultdict(set)
        for worker, stages in self._stages.items():
            for stage in stages:
                self._holders[stage].add(worker)

    def twins(self, worker: Worker) -> dict[str, int]:
        """By node, the workers that have any of this one's stages, with itself."""
        found = set[Worker]().union(*map(self._holders.__getitem__, self._stages[worker]))
        return defaultdict(int, Counter(map(self.nodes.__getitem__, found)))
