"""A plan as the runtime needs it: who sends which tensors where."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.ir.dialects import constant_value, get_dialect
from dinfer.ir.graph import STRING, Array, Graph, SharedVariable
from dinfer.ir.graph.strings import map_to_bytes
from dinfer.runtime.signature import Signature


class PartitionKey(NamedTuple):
    model: str
    version: str
    plan_id: str
    position: int


class Destination(NamedTuple):
    stage: int
    partition: int
    tensors: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class PartitionSpec:
    """What a host needs to run one partition."""

    key: PartitionKey
    subgraph: Graph
    destinations: tuple[Destination, ...]
    results: tuple[str, ...]
    """The model's outputs among the subgraph's."""
    fallbacks: tuple[BackendChoice, ...] = ()

    @property
    def reports(self) -> bool:
        """Every partition leads to one that reports, so a request ends only when all have run."""
        return bool(self.results) or not self.destinations


@dataclass(frozen=True, eq=False)
class Wiring:
    """What a driver needs to run one model."""

    name: str
    version: str
    plan_id: str
    platform: str
    signature: Signature
    feeds: tuple[Destination, ...]
    reports: int
    constant_outputs: dict[str, Array]
    stage_backends: tuple[str, ...]
    stateful: bool
    shared_variables: tuple[SharedVariable, ...] = ()
    """Those that it uses."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """What the partitions get for each input that a job may lack."""
    is_program: bool = False
    """If so, its one partition gets whatever inputs a job has, and may give any outputs."""


def new_plan_id() -> str:
    return secrets.token_hex(8)


def wire(
    plan: Plan, name: str, backends: Sequence[BackendChoice] = (), version: str = "1"
) -> tuple[Wiring, Sequence[PartitionSpec]]:
    """A partition may fall back to those of `backends` that come after its own."""
    places = {choice.name: place for place, choice in enumerate(backends)}
    plan_id, graph = new_plan_id(), plan.graph
    feeds: list[Destination] = []
    destinations: list[list[Destination]] = [[] for _ in plan.partitions]
    for partition in plan.partitions:
        by_source: dict[int, list[str]] = {}
        for copy in partition.copies:
            by_source.setdefault(copy.attributes["source"], []).append(copy.name)
        for source, names in by_source.items():
            destinations[source].append(Destination(partition.stage, partition.index, tuple(names)))
        copied = {copy.name for copy in partition.copies}
        given = tuple(tensor for tensor in partition.subgraph.inputs if tensor not in copied)
        if given or not by_source:  # a partition with no inputs still has to be told to run
            feeds.append(Destination(partition.stage, partition.index, given))
    specs = [
        PartitionSpec(
            PartitionKey(name, version, plan_id, partition.index),
            replace(partition.subgraph, name=f"{name}/{partition.index}"),
            tuple(destinations[partition.index]),
            tuple(tensor for tensor in partition.subgraph.outputs if tensor in graph.outputs),
            tuple(backends[places.get(partition.backend, len(backends)) + 1 :]),
        )
        for partition in plan.partitions
    ]
    dialect = get_dialect(graph.dialect)
    variables = tuple(each for each in graph.shared_variables if each.before in graph.inputs)
    wiring = Wiring(
        name=name,
        version=version,
        plan_id=plan_id,
        platform=dialect.platform,
        signature=Signature(graph),
        feeds=tuple(feeds),
        reports=sum(spec.reports for spec in specs),
        constant_outputs={
            n: _own_copy(constant_value(graph, n)) for n in graph.outputs if n in graph.constants
        },
        stage_backends=tuple(stage.backend for stage in plan.stages),
        stateful=dialect.keeps_state(graph) or bool(graph.shared_variables or graph.controls),
        shared_variables=variables,
        defaults=graph.left_out | {each.before: each.initial for each in variables},
    )
    return wiring, specs


def wire_alone(subgraph: Graph, name: str) -> tuple[Wiring, PartitionSpec]:
    """A subgraph as a model of one partition."""
    key = PartitionKey(name, "1", new_plan_id(), 0)
    feeds = (Destination(0, 0, subgraph.inputs),)
    wiring = Wiring(name, key.version, key.plan_id, "", Signature(subgraph), feeds, 1, {}, (), stateful=False)
    return wiring, PartitionSpec(key, subgraph, (), subgraph.outputs)


def _own_copy(array: Array) -> Array:
    return map_to_bytes(array) if array.dtype == STRING else np.array(array)
