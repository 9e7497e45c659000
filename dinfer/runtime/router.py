"""Chooses a replica for each stage."""

import random
import time
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from dinfer.errors import UnavailableError

Replicas = Sequence[Sequence[str]]
"""For each stage, the hosts that have its partitions."""

# A hop to another machine must be clearly the less busy: its load counts this many times, and this much more.
_FAR_FACTOR, _FAR_REQUESTS = 1.25, 1.5


class Router:
    """It takes the least busy host, but any healthy one before one that has lately failed or stalled."""

    def __init__(self, reachable: Container[str]) -> None:
        self._reachable = reachable
        self._load: Counter[str] = Counter()  # requests in flight, by each host on their routes
        self._avoided_until: dict[str, float] = {}
        self.unwell: set[str] = set()
        """Hosts that have stalled, fallen silent or begun to stop."""
        self._machines: Mapping[str, str] = {}
        self._may_have_rivals = False

    def locate(self, machines: Mapping[str, str], may_have_rivals: bool = False) -> None:
        """Takes each host's machine. Where there are several, a route keeps to one if it can.

        Rivals are other gateways, which send to the same hosts.
        """
        self._machines = machines if len(set(machines.values())) > 1 else {}
        self._may_have_rivals = may_have_rivals

    def can_route(self, replicas: Replicas) -> bool:
        return all(any(host in self._reachable for host in hosts) for hosts in replicas)

    def has_healthy(self, hosts: Sequence[str]) -> bool:
        return any(host in self._reachable and not self._is_avoided(host) for host in hosts)

    def open_route(self, replicas: Replicas, tried: Container[str] = ()) -> tuple[str, ...]:
        route: list[str] = []
        for stage, hosts in enumerate(replicas):
            candidates = [host for host in hosts if host in self._reachable]
            if not candidates:
                raise UnavailableError(f"No worker of stage {stage} can be reached.")
            if self._may_have_rivals:  # each gateway sees only its own load, so all would pick the same host
                first = random.randrange(len(candidates))
                candidates = candidates[first:] + candidates[:first]
            load = self._load_from(route[-1], candidates) if self._machines and route else self._load
            route.append(
                min(candidates, key=lambda host: (self._is_avoided(host), host in tried, load[host]))
            )
        for host in route:
            self._load[host] += 1
        return tuple(route)

    def close_route(self, route: Sequence[str]) -> None:
        for host in route:
            self._load[host] -= 1
            if not self._load[host]:
                del self._load[host]

    def avoid(self, host: str, seconds: float) -> None:
        self._avoided_until[host] = time.monotonic() + seconds

    def forget(self, host: str) -> None:
        self._avoided_until.pop(host, None)
        self.unwell.discard(host)

    def _load_from(self, previous: str, hosts: Sequence[str]) -> Mapping[str, float]:
        machines, load = self._machines, self._load
        here = machines.get(previous)
        return {
            host: load[host] if machines.get(host) == here else _FAR_FACTOR * load[host] + _FAR_REQUESTS
            for host in hosts
        }

    def _is_avoided(self, host: str) -> bool:
        return host in self.unwell or (
            host in self._avoided_until and time.monotonic() < self._avoided_until[host]
        )
