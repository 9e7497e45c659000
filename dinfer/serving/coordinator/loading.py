"""Loads one plan on its seats."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from dinfer.compiler.planner import Plan
from dinfer.errors import UnavailableError, listing
from dinfer.runtime.wiring import PartitionSpec
from dinfer.serving.coordinator.placement.assignment import Tenancy, fit_together, memory_held
from dinfer.serving.coordinator.seat import REPLACEMENT_SECONDS, Seat, Share

logger = logging.getLogger(__name__)

_LOADS_AT_ONCE = 16


class WorkerDied(UnavailableError):
    """While it loaded a plan."""


def share_of(plan: Plan, specs: Sequence[PartitionSpec], indices: Sequence[int]) -> Share:
    """For a worker with these stages. Only a standalone one has several."""
    stages = [plan.stages[index] for index in indices]
    own = tuple(spec for part, spec in zip(plan.partitions, specs, strict=True) if part.stage in indices)
    size = sum(stage.memory_bytes for stage in stages)
    tenancy = Tenancy(own[0].key.model, indices[0], size, stages[0].memory_limit)
    return Share(own, stages[0].threads or 1, tenancy)


def check_room(seat: Seat, share: Share) -> None:
    """For a standalone worker, beside which no other can be started. The planner knows of no other model."""
    others = list(seat.tenancies)
    if not fit_together(together := [*others, share.tenancy]):
        needed, limit = memory_held(together), min(t.memory_limit for t in together if t.memory_limit)
        raise UnavailableError(
            f"The worker at {seat.worker.address} needs {needed:,} bytes ({needed / 2**20:,.1f} MiB) to load "
            f"{share.model!r} while it has {listing(dict.fromkeys(each.model for each in others))}, "
            f"but has {limit:,} for models. Unload one first, or give more workers to --remote."
        )


def load(
    shares: Mapping[Seat, Share], stages: Sequence[Sequence[Seat]], hand_back: bool, warily: bool
) -> None:
    """A plan may crash whatever loads it. With `warily`, one replica of each stage tries first."""
    up = [s for s in shares if s.wait_until_up(0 if s.worker.standalone else REPLACEMENT_SECONDS)]
    for seats in stages:
        if not any(seat in up for seat in seats):
            raise UnavailableError(f"The worker at {seats[0].worker.address} does not answer.")
    for seat in shares.keys() - up:
        seat.promise(shares[seat], f"The worker at {seat.worker.address} does not answer.")
    leaders = {next(seat for seat in seats if seat in up) for seats in stages} if warily else set()
    done = itertools.count(1)

    def load_one(seat: Seat) -> None:
        worker = seat.worker
        try:
            seat.take(shares[seat], hand_back)
        except UnavailableError as error:
            raise error if worker.is_still_there() else WorkerDied(str(error)) from None
        logger.info("Loading partitions (%d of %d workers done)", next(done), len(up))

    logger.info("Loading partitions")
    executor = ThreadPoolExecutor(_LOADS_AT_ONCE)
    try:
        for group in (leaders, [seat for seat in up if seat not in leaders]):
            loads = [executor.submit(load_one, seat) for seat in group]
            wait(loads)
            for each in loads:
                each.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # closing the workers ends the calls under way
