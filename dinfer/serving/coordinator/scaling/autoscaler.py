"""Sets the desired replicas of each stage that has a range of them. The loop does the rest."""

from collections.abc import Mapping
from dataclasses import replace

from dinfer.machine import available_cores, available_memory
from dinfer.serving.coordinator.control.desired import Desired, Scaling, StageSpec
from dinfer.serving.coordinator.control.observed import Observed, Phase, PlanStatus, WorkerTotals
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, memory_held
from dinfer.serving.coordinator.placement.resources import CPU
from dinfer.serving.coordinator.scaling.meter import StageMeter, cores_used
from dinfer.serving.coordinator.scaling.policy import Pace, ScalingPolicy

PACE = Pace()
# A worker that keeps less of a core busy than this while it runs is waiting for a device.
_BUSY_ON_A_DEVICE = 0.5


class Autoscaler:
    def __init__(self, one_machine: bool) -> None:
        self._one_machine = one_machine
        self._scalers: dict[tuple[PlanStatus, int, Scaling], _StageScaler] = {}
        self._totals: Mapping[int, WorkerTotals] = {}

    def scale(self, desired: Desired, observed: Observed, now: float) -> None:
        """It acts once on each new measurement."""
        if desired.sample_seconds is not None and observed.totals is self._totals:
            return
        self._scalers = {
            (plan, index, stage.scaling): self._scalers.get((plan, index, stage.scaling))
            or _StageScaler(plan, index, stage, stage.scaling, now)
            for key, plan in observed.plans.items()
            for index, stage in enumerate(plan.spec.stages)
            if stage.scaling and plan.phase is Phase.READY and plan.spec.partitions
            if desired.plans.get(key) is plan.spec
        }
        desired.sample_seconds = PACE.sample if self._scalers else None
        if observed.totals is self._totals:
            return
        before, self._totals = self._totals, observed.totals
        cores = {number: cores_used(before.get(number), totals) for number, totals in self._totals.items()}
        for (plan, index, _), scaler in self._scalers.items():
            request, spec = scaler.request(observed, cores if self._one_machine else None, now), plan.spec
            if request is not None and request != spec.stages[index].request:
                desired.plans[spec.id] = desired.plans[spec.id].with_request(index, request)


class _StageScaler:
    def __init__(self, plan: PlanStatus, index: int, stage: StageSpec, scaling: Scaling, now: float) -> None:
        self._plan, self._index, self._stage, self._scaling = plan, index, stage, scaling
        self._meter = StageMeter(plan.spec.id, scaling.concurrency)
        self._policy = ScalingPolicy(scaling.least, scaling.most, len(plan.staying(index)), now, PACE)

    def request(
        self, observed: Observed, cores: Mapping[int, float] | None, now: float
    ) -> PlacementRequest | None:
        """`cores` are those that each worker uses, if all are on one machine."""
        workers = [each.worker for each in self._plan.staying(self._index) if not each.is_spare]
        totals = [observed.totals[each.number] for each in workers if each.number in observed.totals]
        traffic = (gateway.report.traffic.get(self._plan.spec.id) for gateway in observed.gateways)
        sample = self._meter.sample(totals, len(workers), sum(each.requests for each in traffic if each))
        if sample is None:
            return None
        # Measuring alone would not do: on a full machine, every worker gets less than it could use.
        is_on_cpu = any(each.device in ("cpu", None) for each in totals)
        is_bound_by_cores = is_on_cpu or self._meter.cores_while_running >= _BUSY_ON_A_DEVICE
        request, room = self._stage.request, None
        if cores is not None:
            room = self._room(observed, cores, is_bound_by_cores)
        elif is_bound_by_cores and self._scaling.may_reserve_cores:
            # Workers ask for no cores as a rule. If these did not, no node would ever seem full.
            reserved = {**request.worker.reserved, CPU: self._stage.threads}
            request = replace(request, worker=replace(request.worker, reserved=reserved))
        # It may have fewer than its least, while it grows into a new range.
        wanted = max(self._policy.observe(now, sample, room), self._scaling.least)
        return replace(request, least=wanted, most=wanted)

    def _room(self, observed: Observed, cores: Mapping[int, float], is_bound_by_cores: bool) -> int:
        """The most replicas for which this machine has the memory, and the cores if those bind them."""
        own = {each.worker for each in self._plan.stages[self._index]}
        others = [each for each in observed.workers if each not in own and not each.standalone]
        memory = available_memory() - sum(memory_held(each.usages) for each in others)
        most = memory // max(self._stage.request.usage.memory_bytes, 1)
        idle = available_cores() - int(sum(cores.get(each.number, 0) for each in others))
        return min(most, idle // self._stage.threads) if is_bound_by_cores else most
