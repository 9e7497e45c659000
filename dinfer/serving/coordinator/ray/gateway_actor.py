"""A gateway as a Ray actor."""

from dinfer.serving.coordinator.ray.leaving import leave_on_notice
from dinfer.serving.gateway.server import Gateway


class GatewayActor(Gateway):
    def __init__(self) -> None:
        super().__init__(awaits_routes=True)
        leave_on_notice(self.leave)
