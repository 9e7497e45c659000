"""What a served plan should give, from the measured times of its partitions and links."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dinfer.compiler.planner.plan import Plan, Prediction


@dataclass(frozen=True)
class LinkCost:
    """One way between two workers."""

    seconds: float
    seconds_per_byte: float

    def carry(self, size: int) -> float:
        return self.seconds + size * self.seconds_per_byte


@dataclass(frozen=True)
class Timed:
    seconds: float
    busy: float
    """The cores that it keeps busy meanwhile. A device's is near 0."""


class ClientCall(NamedTuple):
    """Between a client and the gateway."""

    request_bytes: int
    answer_bytes: int
    call: Timed
    """For both ends together."""


def predict(
    plan: Plan, times: Sequence[Timed], link: LinkCost, client: ClientCall, cores: int | None
) -> Prediction:
    """The client, the gateway and all but standalone workers share the `cores`."""
    done: list[float] = []
    per_stage, shared = [0.0] * len(plan.stages), 0.0
    for partition, timed in zip(plan.partitions, times, strict=True):
        hop = link.carry(
            sum(plan.typical_bytes[copy.name] for copy in partition.copies)
            if partition.copies
            else client.request_bytes
        )
        ready = max((done[copy.attributes["source"]] for copy in partition.copies), default=0.0)
        done.append(ready + hop + timed.seconds)
        per_stage[partition.stage] += hop + timed.seconds
        shared += 0 if plan.stages[partition.stage].workers else hop + timed.seconds * timed.busy
    on_standalone: dict[tuple[str, ...], float] = defaultdict(float)  # stages may share standalone workers
    for stage, seconds in zip(plan.stages, per_stage, strict=True):
        on_standalone[stage.workers] += seconds
    rates = [
        (stage.replicas or 1) / (on_standalone[stage.workers] if stage.workers else seconds)
        for stage, seconds in zip(plan.stages, per_stage, strict=True)
    ]
    return _through_a_gateway(max(done, default=0.0), rates, shared, link, client, cores)


def predict_replicas(
    whole: Timed, workers: int, link: LinkCost, client: ClientCall, cores: int | None
) -> Prediction:
    """For the uncut model on each of that many workers."""
    seconds, shared = (link.carry(client.request_bytes) + whole.seconds * share for share in (1, whole.busy))
    return _through_a_gateway(seconds, [workers / seconds], shared, link, client, cores)


def _through_a_gateway(
    path: float, rates: Sequence[float], shared: float, link: LinkCost, client: ClientCall, cores: int | None
) -> Prediction:
    back, cpu = link.carry(client.answer_bytes), client.call.seconds * client.call.busy
    gateway = back + cpu / 2  # its one thread does the server's half of the call
    most = min([*rates, 1 / gateway, *([cores / (shared + back + cpu)] if cores else [])])
    return Prediction(client.call.seconds + path + back, most)
