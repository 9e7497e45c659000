"""Gives the core the routing table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dinfer import _core
from dinfer.serving.gateway.table import RoutingTable

if TYPE_CHECKING:
    from dinfer.serving.gateway.fronts import Fronts, Hosted
    from dinfer.serving.generation.files import Generation
    from dinfer.serving.generation.totals import Totals


class Routing:
    def __init__(self, executor: _core.Executor, mesh: _core.Mesh) -> None:
        self.executor, self._mesh = executor, mesh
        self.table = RoutingTable()
        self.plans: Mapping[str, _core.Plan] = {}
        """By id."""
        self._fronts: Fronts | None = None

    def front(self, plan_id: str, generation: "Generation", totals: "Totals | None") -> "Hosted":
        """It lasts as long as its plan, so streams end on the version that they began on."""
        from dinfer.serving.gateway.fronts import Fronts

        fronts = self._fronts = self._fronts or Fronts(self.executor, self._mesh)
        routes, routed = self.table.plans[plan_id], self.plans[plan_id]
        return fronts.hosted.get(plan_id) or fronts.add(routes, routed, generation, totals)

    def requests(self, plan_id: str) -> int:
        """A stream counts between its steps too, and while it waits."""
        hosted = self._fronts and self._fronts.hosted.get(plan_id)
        return max(self.plans[plan_id].requests, hosted.plan.requests if hosted else 0)

    def update(self, table: RoutingTable) -> None:
        old = self.plans
        plans = {
            key: old.get(key) or self.executor.plan(routes.wiring) for key, routes in table.plans.items()
        }
        self.executor.locate(dict(table.machines), has_rivals=table.is_for_a_cluster)
        for key, routes in table.plans.items():
            if routes is not self.table.plans.get(key):
                self.executor.pair(plans[key], routes.partners)
                self.executor.route(plans[key], routes.replicas, routes.problem)
        for key in old.keys() - plans.keys():
            self.executor.route(old[key], None)
        if self._fronts:
            self._fronts.update(table.plans)
        self.table, self.plans = table, plans
