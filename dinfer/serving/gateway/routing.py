"""Gives the core the routing table."""

from collections.abc import Mapping

from dinfer import _core
from dinfer.serving.gateway.table import RoutingTable


class Routing:
    def __init__(self, executor: _core.Executor) -> None:
        self.executor = executor
        self.table = RoutingTable()
        self.plans: Mapping[str, _core.Plan] = {}
        """By id."""

    def update(self, table: RoutingTable) -> None:
        old = self.plans
        plans = {
            key: old.get(key) or self.executor.plan(routes.wiring) for key, routes in table.plans.items()
        }
        self.executor.locate(dict(table.machines), has_rivals=table.is_for_a_cluster)
        for key, routes in table.plans.items():
            if routes is not self.table.plans.get(key):
                self.executor.route(plans[key], routes.replicas, routes.problem)
        for key in old.keys() - plans.keys():
            self.executor.route(old[key], None)
        self.table, self.plans = table, plans
