"""The first replicas of a stage get their weights from the coordinator, and the rest from those."""

from collections import Counter
from collections.abc import Iterable, Iterator

from dinfer.serving.coordinator.control.observed import Health, PlanStatus, Replica, State

_FROM_THE_COORDINATOR, _FROM_A_REPLICA = 2, 8  # the loads of a stage at once
# Less costs the coordinator too little for any replica to wait for another.
_LEAST_BYTES = 1 << 20


class WeightSources:
    """For one pass of the loop."""

    def __init__(self) -> None:
        self._readers: dict[tuple[PlanStatus, tuple[int, ...]], Counter[Replica | None]] = {}

    def grant(self, replicas: Iterable[Replica]) -> Iterator[tuple[Replica, Replica | None]]:
        """Those that need not wait, each with its source. None is the coordinator."""
        for replica in replicas:
            if sum(replica.plan.spec.stages[index].weight_bytes for index in replica.stages) < _LEAST_BYTES:
                yield replica, None
                continue
            readers, node = self._readers_beside(replica), replica.worker.node
            if holders := [each for each in readers if each is not None]:
                free = (each for each in holders if readers[each] < _FROM_A_REPLICA)
                source = min(free, key=lambda each: (each.worker.node != node, readers[each]), default=None)
                may_begin = source is not None
            else:
                source, may_begin = None, readers[None] < _FROM_THE_COORDINATOR
            if may_begin:
                readers[source] += 1
                yield replica, source

    def _readers_beside(self, replica: Replica) -> Counter[Replica | None]:
        """Its twins that have the weights, and the coordinator, each with the loads that it is feeding."""
        stages = tuple(replica.stages)
        if (key := (replica.plan, stages)) not in self._readers:
            alike = (each for each in replica.plan.stages[stages[0]] if tuple(each.stages) == stages)
            twins = [each for each in alike if each.worker.health is Health.UP]
            holders = [each for each in twins if each.state in (State.LINKING, State.SERVING)]
            feeding = Counter(each.source for each in twins if each.state is State.LOADING)
            self._readers[key] = Counter({each: feeding[each] for each in (None, *holders)})
        return self._readers[key]
