"""The autoscaler as the control loop calls it, at every pass."""

from dinfer.runtime.wire.generated.workload_pb2 import WorkerInfo
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Observed, WorkerTotals
from dinfer.serving.coordinator.scaling.autoscaler import Autoscaler


def test_passes_go_on_after_the_last_model_that_scales_has_gone():
    desired, observed, autoscaler = Desired(), Observed(), Autoscaler(one_machine=True)
    desired.sample_seconds, observed.totals = 1.0, {1: WorkerTotals(5.0, WorkerInfo(id="a"), "cpu")}
    for now in (6.0, 7.0, 8.0):
        autoscaler.scale(desired, observed, now)
        assert desired.sample_seconds is None
