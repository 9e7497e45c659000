"""How many workers a plan gets, and how many threads each."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dinfer.dialects import get_dialect
from dinfer.errors import UsageError
from dinfer.graph import Graph

Worker = TypeVar("Worker")


@dataclass(frozen=True)
class Sizing:
    replicas: int
    threads: int


def size_for_one_machine(stages: int, cores: int, replicas: int | None, threads: int | None) -> Sizing:
    """Replicas fill the cores, since they scale better than an engine's threads. Threads take the rest."""
    stages = max(stages, 1)
    replicas = replicas or max(1, cores // (stages * (threads or 1)))
    return Sizing(replicas, threads or max(1, cores // (stages * replicas)))


def available_cores() -> int:
    """What this process may use, which in a container can be far less than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such controller, or the quota is "max"
        return cores


def default_backends(graph: Graph) -> list[str]:
    return [get_dialect(graph.dialect).engine, "reference"]


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r}.")


def share_out(workers: Sequence[Worker], stages: int) -> list[Sequence[Worker]]:
    """The replicas of each stage. With fewer workers than stages, neighbouring stages share one."""
    if len(workers) >= stages:
        return [workers[stage::stages] for stage in range(stages)]
    return [[workers[stage * len(workers) // stages]] for stage in range(stages)]
