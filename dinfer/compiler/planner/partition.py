"""Groups units into as few single-backend runs as it can.

The runs form one sequence in which each reads only from earlier ones, so they cannot wait on each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dinfer.compiler.planner.units import Unit


@dataclass(frozen=True)
class Run:
    backend: str
    units: Sequence[Unit]


def group_by_backend(units: Sequence[Unit], backends: Mapping[Unit, str]) -> list[Run]:
    """The fewest possible for two backends. For more that is NP-hard, and this is a greedy choice."""
    consumers: dict[Unit, list[Unit]] = {unit: [] for unit in units}
    for unit in units:
        for source in unit.sources:
            consumers[source].append(unit)
    switches_ahead: dict[Unit, int] = {}
    for unit in reversed(units):
        switches_ahead[unit] = max(
            (switches_ahead[later] + (backends[later] != backends[unit]) for later in consumers[unit]),
            default=0,
        )
    position = {unit: index for index, unit in enumerate(units)}

    def schedule(backend: str) -> list[Run]:
        """Lets a backend take all that it can, then moves to the one with the most switches still ahead."""
        waiting = {unit: len(unit.sources) for unit in units}
        ready: dict[str, list[Unit]] = {}
        urgency: dict[str, int] = {}

        def offer(unit: Unit) -> None:
            ready.setdefault(backends[unit], []).append(unit)
            urgency[backends[unit]] = max(urgency.get(backends[unit], 0), switches_ahead[unit])

        for unit in units:
            if not unit.sources:
                offer(unit)
        runs = []
        while ready:
            for unit in ready[backend]:  # the list grows as its units make others ready
                for later in consumers[unit]:
                    waiting[later] -= 1
                    if not waiting[later]:
                        offer(later)
            runs.append(Run(backend, sorted(ready.pop(backend), key=position.__getitem__)))
            del urgency[backend]
            backend = max(urgency, key=urgency.__getitem__, default="")
        return runs

    starts = dict.fromkeys(backends[unit] for unit in units if not unit.sources)
    return min(map(schedule, starts), key=len, default=[])
