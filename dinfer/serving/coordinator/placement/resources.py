"""What workers ask Ray for, and what its nodes have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

from dinfer.backend.registry import BackendChoice
from dinfer.errors import UsageError, listing
from dinfer.ir.dialects.python import PYTHON

Resources = Mapping[str, float]
"""Amounts by Ray's names for them."""

CPU, GPU, MEMORY = "CPU", "GPU", "memory"

_FINEST, _MOST = 1e-4, 1e14  # Ray counts in ten-thousandths, in 64 bits
_RAYS_OWN = ("object_store_memory", "bundle")


class Traits(NamedTuple):
    """From a backend's class."""

    resources: Resources
    concurrency: int


@dataclass(frozen=True)
class WorkerSpec:
    """A worker to be started."""

    choice: BackendChoice
    needs: Resources = field(default_factory=dict)
    """Those of all its backend's workers. Only workers with the same can stand in for each other."""
    reserved: Resources = field(default_factory=dict)
    """Memory or cores for the stage that it is started for."""
    node: str = ""
    """Where it should be, if there is room."""

    @property
    def resources(self) -> Resources:
        return {**self.reserved, **self.needs}

    @property
    def is_dedicated(self) -> bool:
        """Whether it ends with its one plan, since a process cannot forget what a script has imported."""
        return self.choice.kind == PYTHON


@dataclass(frozen=True)
class Node:
    total: Resources
    free: Resources
    address: str = ""
    """The HOST:PORT of its raylet."""
    is_draining: bool = False


@dataclass(frozen=True)
class Cluster:
    nodes: Mapping[str, Node]
    """By Ray's id for each."""
    may_grow: bool = False
    """Whether an autoscaler could add one."""
    barred: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each backend that was asked about, the nodes that cannot run it, and why."""
    own: str = ""
    """The coordinator's node."""
    for_gateways: Sequence[str] = ()
    """The nodes that may have a gateway, the best first."""


def gateway_resources(given: Resources | None) -> tuple[Resources, Resources]:
    """Those of the gateways, and the rest."""
    own, rest = {}, {}
    for key, amount in (given or {}).items():
        prefix, _, name = str(key).partition(".")
        if prefix == "gateway" and name:
            own[name] = _checked(key, name, amount)
        else:
            rest[key] = amount
    return overridden({}, own), rest


def resources_by_backend(
    given: Resources | None, choices: Sequence[BackendChoice], standalone: Collection[str] = ()
) -> dict[str, Resources]:
    """As with options, a prefix names one instance, or a kind and so all its instances."""
    prefixes = list(dict.fromkeys(name for choice in choices for name in (choice.name, choice.kind)))
    grouped: dict[str, dict[str, float]] = {}
    for key, amount in (given or {}).items():
        prefix, _, name = str(key).partition(".")
        if not name or prefix not in prefixes:
            raise UsageError(f"The resource {key!r} must be BACKEND.NAME, for one of {listing(prefixes)}.")
        if prefix in standalone:
            raise UsageError(f"The resource {key!r} has no use: Ray does not start standalone workers.")
        grouped.setdefault(prefix, {})[name] = _checked(key, name, amount)
    return {each.name: grouped.get(each.kind, {}) | grouped.get(each.name, {}) for each in choices}


def _checked(key: str, name: str, amount: object) -> float:
    if name in _RAYS_OWN:
        raise UsageError(f"Ray lets no worker ask for {name!r}.")
    number = float(amount) if isinstance(amount, Real) and not isinstance(amount, bool) else -1.0
    if not (number == 0 or _FINEST <= number <= _MOST):
        raise UsageError(f"The resource {key!r} takes 0, or {_FINEST:g} to {_MOST:g}; not {amount!r}.")
    if not number.is_integer() and (name == MEMORY or (name == GPU and number > 1)):
        unit = "bytes" if name == MEMORY else "GPUs, or a share of one"
        raise UsageError(f"The resource {key!r} takes a whole number of {unit}; not {amount!r}.")
    return number


def overridden(own: Resources, given: Resources) -> Resources:
    return {name: amount for name, amount in {**own, **given}.items() if amount}


def covers(have: Resources, need: Resources) -> bool:
    return all(have.get(name, 0) + _FINEST / 2 >= amount for name, amount in need.items())


def less(have: Resources, taken: Resources) -> Resources:
    return {name: have.get(name, 0) - taken.get(name, 0) for name in {*have, *taken}}


def plus(have: Resources, more: Resources) -> Resources:
    return {name: have.get(name, 0) + more.get(name, 0) for name in {*have, *more}}


def in_words(resources: Resources) -> str:
    return " and ".join(
        f"{amount / 2**20:,.0f} MiB of memory" if name == MEMORY else f"{amount:g} {name!r}"
        for name, amount in resources.items()
    )


def barred_in_words(cluster: Cluster, name: str, among: Collection[str]) -> list[str]:
    """A sentence for each reason."""
    hosts: dict[str, list[str]] = {}
    for node, reason in cluster.barred.get(name, {}).items():
        if node in among:
            hosts.setdefault(reason, []).append(cluster.nodes[node].address.rpartition(":")[0])
    return [
        f"The node{'s' * (len(found) > 1)} {listing(sorted(found))} cannot run {name!r}: {reason}"
        for reason, found in hosts.items()
    ]


def with_resources(cluster: Cluster, need: Resources) -> list[str]:
    """The nodes that have them, free or not."""
    return [key for key, node in cluster.nodes.items() if covers(node.total, need)]


def shortage(spec: WorkerSpec, lacking: int, cluster: Cluster) -> str:
    """Why that many workers like this one cannot start."""
    name, suited = spec.choice.name, with_resources(cluster, spec.needs)
    barred = cluster.barred.get(name, {})
    if suited and all(node in barred for node in suited):
        return " ".join(barred_in_words(cluster, name, suited))
    need, totals = spec.resources, [node.total for key, node in cluster.nodes.items() if key not in barred]
    opening = f"A worker for {spec.choice.name!r} needs {in_words(need)}"
    if absent := [name for name in need if not any(total.get(name) for total in totals)]:
        return f"{opening}, but no node of this Ray has any {listing(absent)}."
    if not any(covers(total, need) for total in totals):
        return f"{opening}, but no one node of this Ray has that much."
    in_all = {name: sum(total.get(name, 0) for total in totals) for name in need}
    return (
        f"{opening}, and there is no room for {lacking} more: this Ray has {in_words(in_all)} in all. "
        "Ask for fewer replicas or stages, or for less with --resource."
    )
