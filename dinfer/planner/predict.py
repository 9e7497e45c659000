"""What a served plan should give, from the measured times of its partitions and links."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dinfer.planner.plan import Plan, Prediction

# A gateway's work for a request, and its client's, in round trips to a worker; and for each byte, in the
# link's time for one. A faster machine has a faster link, so these hold better than seconds would.
_GATEWAY_TRIPS, _CLIENT_TRIPS, _FRONT_BYTES = 1.5, 1.0, 4.0


@dataclass(frozen=True)
class Link:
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


def predict(
    plan: Plan, times: Sequence[Timed], link: Link, sizes: tuple[int, int], cores: int | None
) -> Prediction:
    """`sizes` are a request's bytes and its answer's. All but standalone workers share the `cores`."""
    done: list[float] = []
    per_stage, shared = [0.0] * len(plan.stages), 0.0
    for partition, timed in zip(plan.partitions, times, strict=True):
        hop = link.carry(
            sum(plan.typical_bytes[copy.name] for copy in partition.copies) if partition.copies else sizes[0]
        )
        ready = max((done[copy.attributes["source"]] for copy in partition.copies), default=0.0)
        done.append(ready + hop + timed.seconds)
        per_stage[partition.stage] += hop + timed.seconds
        shared += 0 if plan.stages[partition.stage].workers else hop + timed.seconds * timed.busy
    on_sites: dict[tuple[str, ...], float] = defaultdict(float)  # stages may share standalone workers
    for stage, seconds in zip(plan.stages, per_stage, strict=True):
        on_sites[stage.workers] += seconds
    rates = [
        (stage.replicas or 1) / (on_sites[stage.workers] if stage.workers else seconds)
        for stage, seconds in zip(plan.stages, per_stage, strict=True)
    ]
    return _through_a_gateway(max(done, default=0.0), rates, shared, link, sizes, cores)


def predict_replicas(
    whole: Timed, workers: int, link: Link, sizes: tuple[int, int], cores: int | None
) -> Prediction:
    """For the uncut model on each of that many workers."""
    seconds, shared = (link.carry(sizes[0]) + whole.seconds * share for share in (1, whole.busy))
    return _through_a_gateway(seconds, [workers / seconds], shared, link, sizes, cores)


def _through_a_gateway(
    path: float, rates: Sequence[float], shared: float, link: Link, sizes: tuple[int, int], cores: int | None
) -> Prediction:
    copying = _FRONT_BYTES * sum(sizes) * link.seconds_per_byte
    gateway = link.carry(sizes[1]) + _GATEWAY_TRIPS * 2 * link.seconds + copying
    client = _CLIENT_TRIPS * 2 * link.seconds
    most = min([*rates, 1 / gateway, *([cores / (shared + gateway)] if cores else [])])
    return Prediction(client + gateway + path, most)
