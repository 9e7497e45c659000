"""Scales each stage that has a range of replicas."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from dinfer.compiler.planner.estimates.machine import available_cores, available_memory
from dinfer.errors import Error, brief
from dinfer.formatting import counted
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.placed import Elasticity, PlacedStage, Placement
from dinfer.serving.coordinator.scaling.meter import Reader, Reading, StageMeter, cores_used
from dinfer.serving.coordinator.scaling.policy import Pace, ScalingPolicy
from dinfer.serving.coordinator.seat import Seat
from dinfer.serving.gateway.table import Traffic

logger = logging.getLogger(__name__)

PACE = Pace()
# A worker that keeps less of a core busy than this while it runs is waiting for a device.
_BUSY_ON_A_DEVICE = 0.5
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 300.0


class Autoscaler:
    """Each new replica starts on a thread of its own, so one that waits for a node holds nothing up."""

    def __init__(
        self, deployment: Deployment, traffic: Callable[[], Mapping[str, Traffic]], one_machine: bool
    ) -> None:
        self._deployment, self._traffic, self._one_machine = deployment, traffic, one_machine
        self._closed = threading.Event()
        self._scalers: dict[PlacedStage, _StageScaler] = {}
        self._reader = Reader()
        self._readings: Mapping[Seat, Reading] = {}
        threading.Thread(target=self._keep_scaling, name="dinfer-scaling", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for scaler in list(self._scalers.values()):
            scaler.withdraw()
        self._reader.close()

    def _keep_scaling(self) -> None:
        reported = ""
        while not self._closed.wait(PACE.sample):
            try:
                self._scale()
            except Exception as error:
                if not self._closed.wait(PACE.sample) and brief(error) != reported:
                    logger.warning("Cannot scale: %s", reported := brief(error))
        self.close()  # for what the last round began

    def _scale(self) -> None:
        earlier, self._scalers = self._scalers, {}
        for placement in self._deployment.placements:
            for index, stage in enumerate(placement.stages):
                if stage in earlier:
                    self._scalers[stage] = earlier.pop(stage)
                elif stage.elasticity is not None and stage.elasticity.most > stage.elasticity.least:
                    self._scalers[stage] = _StageScaler(
                        self._deployment, placement, index, stage.elasticity, self._one_machine
                    )
        for scaler in earlier.values():
            scaler.withdraw()
        if not self._scalers:
            return
        self._deployment.replicas.drop_drained(self._traffic)
        traffic = self._traffic()
        before, readings = self._readings, self._reader.read(self._deployment.seats)
        self._readings = readings
        cores = {
            seat: cores_used(before.get(seat), reading)
            for seat, reading in readings.items()
            if not seat.worker.standalone
        }
        for scaler in self._scalers.values():
            if scaler.plan_id in traffic:
                scaler.scale(traffic[scaler.plan_id], readings, cores)


class _StageScaler:
    def __init__(
        self,
        deployment: Deployment,
        placement: Placement,
        index: int,
        elasticity: Elasticity,
        one_machine: bool,
    ) -> None:
        self.plan_id = placement.wiring.plan_id
        self._deployment, self._placement, self._index = deployment, placement, index
        self._stage, self._elasticity, self._one_machine = placement.stages[index], elasticity, one_machine
        self._name = f"stage {index} of {placement.wiring.name}"
        self._meter = StageMeter(self.plan_id, elasticity.concurrency)
        self._policy = ScalingPolicy(
            elasticity.least, elasticity.most, len(self._stage.seats), time.monotonic(), PACE
        )
        self._coming: list[threading.Event] = []  # each is set when its replica has come, or is given up
        self._on_cpu: bool | None = None
        self._retry_at, self._retry_seconds = -math.inf, _RETRY_SECONDS

    def scale(self, traffic: Traffic, readings: Mapping[Seat, Reading], cores: Mapping[Seat, float]) -> None:
        stage = self._stage
        # Counted in this order, a replica that has just come is counted twice, and never missed.
        self._coming = [event for event in self._coming if not event.is_set()]
        seats = stage.seats
        sample = self._meter.sample(
            [readings[s] for s in seats if s in readings], len(seats), traffic.requests
        )
        if sample is None:
            return
        room = self._room(seats, readings, cores) if self._one_machine else None
        wanted = self._policy.observe(time.monotonic(), sample, room)
        if wanted <= len(seats):
            self.withdraw()
        if wanted < len(seats):
            self._deployment.replicas.set_routed(stage, _least_missed(seats, self.plan_id, readings), False)
            logger.info("Scaled %s down to %s.", self._name, counted(len(stage.seats), "replica"))
        for turn in range(len(seats) + len(self._coming), wanted):
            if stage.leaving:
                self._deployment.replicas.set_routed(stage, stage.leaving[-1], True)
                logger.info("Scaled %s up to %s.", self._name, counted(len(stage.seats), "replica"))
            elif time.monotonic() >= self._retry_at:
                self._coming.append(over := threading.Event())
                threading.Thread(
                    target=self._add, args=(turn, over), name="dinfer-scaling", daemon=True
                ).start()

    def withdraw(self) -> None:
        for event in self._coming:
            event.set()

    def _add(self, turn: int, over: threading.Event) -> None:
        try:
            # Workers ask for no cores as a rule. If these did not, no node would ever seem full.
            asks = not self._one_machine and self._is_bound_by_cores(self._stage.seats)
            self._deployment.replicas.add(self._placement, self._index, turn, asks, over)
            self._retry_seconds = _RETRY_SECONDS
            logger.info("Scaled %s up to %s.", self._name, counted(len(self._stage.seats), "replica"))
        except Exception as error:
            if not over.is_set():
                self._retry_at = time.monotonic() + self._retry_seconds
                self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
                logger.warning("Cannot add a replica to %s: %s", self._name, brief(error))
        finally:
            over.set()

    def _room(
        self, seats: Sequence[Seat], readings: Mapping[Seat, Reading], cores: Mapping[Seat, float]
    ) -> int:
        """The most replicas for which this machine has the memory, and the cores if those bind them."""
        share = self._elasticity.share
        others = [seat for seat in cores if seat not in self._stage.all_seats]
        memory = available_memory() - sum(seat.memory_bytes for seat in others)
        most = memory // max(share.tenancy.memory_bytes, 1)
        if self._is_bound_by_cores([seat for seat in seats if seat in readings]):
            return min(most, (available_cores() - int(sum(cores[seat] for seat in others))) // share.threads)
        return most

    def _is_bound_by_cores(self, seats: Sequence[Seat]) -> bool:
        """Measuring alone would not do: on a full machine, every worker gets less than it could use."""
        for seat in seats if self._on_cpu is None else ():
            try:
                self._on_cpu = seat.worker.device().name == "cpu"
                break
            except Error:
                continue
        return self._on_cpu is not False or self._meter.cores_while_running >= _BUSY_ON_A_DEVICE


def _least_missed(seats: Sequence[Seat], plan_id: str, readings: Mapping[Seat, Reading]) -> Seat:
    """One that does no work, else one that can drain soon, else the newest."""

    def worth(seat: Seat) -> tuple[bool, int]:
        works = seat in readings and plan_id not in seat.unloadable
        return works, readings[seat].info.live_sequences if works else 0

    return min(reversed(seats), key=worth)
