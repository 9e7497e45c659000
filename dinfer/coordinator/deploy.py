"""Puts plans on workers, links those, and gives the routes."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.gateway.table import Routes, RoutingTable
from dinfer.planner import Plan
from dinfer.planner.place import share_out
from dinfer.runtime.wiring import PartitionSpec, wire

logger = logging.getLogger(__name__)

_LOADS_AT_ONCE = 16


def deploy(plans: Mapping[str, Plan], pool: WorkerPool, replicas: int, threads: int) -> RoutingTable:
    """The stages of one model go to different workers. Different models share them."""
    needed: Counter[str] = Counter()
    for plan in plans.values():
        needed |= Counter(stage.backend for stage in plan.stages for _ in range(replicas))
    pool.resize(needed)

    models = {}
    loads: dict[WorkerClient, list[PartitionSpec]] = {}
    pairs: dict[frozenset[WorkerClient], tuple[WorkerClient, WorkerClient]] = {}
    for name, plan in plans.items():
        wiring, specs = wire(plan, name)
        hosts = _hosts_by_stage(plan, pool, replicas)
        models[name] = Routes(wiring, [[worker.info.id for worker in workers] for workers in hosts])
        for partition, spec in zip(plan.partitions, specs, strict=True):
            for worker in hosts[partition.stage]:
                loads.setdefault(worker, []).append(spec)
            pairs.update((frozenset(pair), pair) for pair in _neighbours(spec, hosts[partition.stage], hosts))

    total, done = sum(map(len, loads.values())), itertools.count(1)

    def load(worker: WorkerClient) -> None:
        for spec in loads[worker]:
            worker.load(spec, None if worker.standalone else threads)
            logger.info("Loading partitions (%d of %d done)", next(done), total)

    logger.info("Loading partitions")
    executor = ThreadPoolExecutor(_LOADS_AT_ONCE)
    try:
        list(executor.map(load, loads))
        list(executor.map(lambda pair: pair[0].connect(pair[1]), pairs.values()))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # closing the workers ends the calls under way
    return RoutingTable(1, models, {worker.info.id: worker.address for worker in loads})


def _hosts_by_stage(plan: Plan, pool: WorkerPool, replicas: int) -> list[Sequence[WorkerClient]]:
    shares = {}
    for backend, stages in Counter(stage.backend for stage in plan.stages).items():
        workers = pool.workers(backend)
        shares[backend] = iter(
            share_out(workers if workers[0].standalone else workers[: stages * replicas], stages)
        )
    return [next(shares[stage.backend]) for stage in plan.stages]


def _neighbours(
    spec: PartitionSpec, senders: Sequence[WorkerClient], hosts: Sequence[Sequence[WorkerClient]]
) -> Iterator[tuple[WorkerClient, WorkerClient]]:
    """Who dials whom. A standalone worker is dialled, since it may have no way into the cluster."""
    for destination in spec.destinations:
        for sender, receiver in itertools.product(senders, hosts[destination.stage]):
            if sender is not receiver:
                yield (
                    (receiver, sender)
                    if sender.standalone and not receiver.standalone
                    else (sender, receiver)
                )
