"""How many workers each stage gets, and how many threads each of them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from dinfer.compiler.planner.plan import Plan, Stage
from dinfer.errors import ModelError
from dinfer.machine import available_cores, available_memory

Worker = TypeVar("Worker")

# A stage that keeps less of a core busy than this waits for a device.
_BUSY_ON_A_DEVICE = 0.5
_MOST_REPLICAS_OF_A_SLOW_STAGE = 4
# A stage that needs just over a whole number of cores is not given another worker for the noise in that.
_SLACK = 0.15


@dataclass(frozen=True)
class Sizing:
    replicas: int
    threads: int


def size_for_one_machine(stages: int, cores: int, replicas: int | None, threads: int | None) -> Sizing:
    """Replicas fill the cores, since they scale better than an engine's threads. Threads take the rest."""
    stages = max(stages, 1)
    replicas = replicas or max(1, cores // (stages * (threads or 1)))
    return Sizing(replicas, threads or max(1, cores // (stages * replicas)))


def place(
    plan: Plan,
    addresses: Callable[[str], Sequence[str]],
    cores: int | None,
    replicas: int | None,
    threads: int | None,
    goal: str | None,
    served: bool,
) -> Plan:
    """Gives each stage its replicas and threads. What the user gave comes first, then what the stage has.

    `addresses` gives a backend's standalone workers. The others share `cores`, which is None on a cluster.
    With a `goal`, the stages have their measured times.
    """
    if not served:
        sized = (
            replace(s, replicas=1, threads=threads or s.threads or available_cores()) for s in plan.stages
        )
        return replace(plan, stages=tuple(_on_standalone(list(sized), addresses)))
    started = [stage for stage in plan.stages if not addresses(stage.backend)]
    most = (
        max(1, available_memory() // max(sum(stage.memory_bytes for stage in started), 1))
        if cores
        else math.inf
    )
    filling = size_for_one_machine(len(started), cores or 1, None, threads).replicas
    even = size_for_one_machine(len(started), cores or 1, replicas or int(min(filling, most)), threads)
    stages = []
    for stage in plan.stages:
        own = threads or stage.threads or even.threads
        measured = _replicas_for(stage, started, cores, own) if goal and stage in started else even.replicas
        stages.append(
            replace(stage, replicas=replicas or stage.replicas or int(min(measured, most)), threads=own)
        )
    return replace(plan, stages=tuple(_on_standalone(stages, addresses)))


def _replicas_for(stage: Stage, stages: Sequence[Stage], cores: int | None, threads: int) -> int:
    """A share of the cores as of the time. Where cores are no limit, as many as keep it level."""
    times, seconds = [each.seconds or 0 for each in stages], stage.seconds or 0
    level = round(seconds / max(min(times), max(times) / _MOST_REPLICAS_OF_A_SLOW_STAGE))
    share = math.ceil(cores / threads * seconds / sum(times) - _SLACK) if cores else 1
    return max(1, share, level if cores is None or (stage.busy or 0) < _BUSY_ON_A_DEVICE else 1)


def _on_standalone(stages: list[Stage], addresses: Callable[[str], Sequence[str]]) -> list[Stage]:
    """A backend's standalone workers are shared out, unless its stages have chosen among these very ones."""
    for backend in {stage.backend for stage in stages}:
        own, present = [i for i, stage in enumerate(stages) if stage.backend == backend], addresses(backend)
        shares: Sequence[Sequence[str]] = [stages[index].workers for index in own]
        if not all(shares) or {address for share in shares for address in share} - set(present):
            shares = share_out(present, len(own)) if present else [()] * len(own)
        for index, share in zip(own, shares, strict=True):
            stages[index] = replace(
                stages[index], workers=tuple(share), replicas=len(share) or stages[index].replicas
            )
        _check_room([stages[index] for index in own], len(present))
    return stages


def _check_room(stages: Sequence[Stage], workers: int) -> None:
    """Those of one backend, which may have had to share standalone workers."""
    held: Counter[str] = Counter()
    for stage in stages:
        held.update(dict.fromkeys(stage.workers, stage.memory_bytes))
        for address in (each for each in stage.workers if held[each] > (stage.memory_limit or math.inf)):
            raise ModelError(
                f"The model needs {len(stages)} standalone workers for {stage.backend}, not {workers}: "
                f"its stages on {address} would take {held[address]:,} bytes, of {stage.memory_limit:,}."
            )


def share_out(workers: Sequence[Worker], stages: int) -> list[Sequence[Worker]]:
    """The replicas of each stage. With fewer workers than stages, neighbouring stages share one."""
    if len(workers) >= stages:
        return [workers[stage::stages] for stage in range(stages)]
    return [[workers[stage * len(workers) // stages]] for stage in range(stages)]
