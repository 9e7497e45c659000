"""From a graph to a plan that is loaded on workers."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from dinfer.coordinator.bench import WorkerBench
from dinfer.coordinator.deployment import Deployment, WorkerDied
from dinfer.errors import BackendError, LayersFailed
from dinfer.graph import Graph
from dinfer.planner import Plan
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import Wiring, wire
from dinfer.tuning import choose_plan

logger = logging.getLogger(__name__)

_MOST_DEATHS_WHILE_LOADING = 3


class Installed(NamedTuple):
    plan: Plan
    wiring: Wiring


class Planning:
    """Plans one graph, with a deployment's workers as the advisors and the bench."""

    def __init__(
        self, deployment: Deployment, graph: Graph, settings: LoadSettings, cores: int | None, served: bool
    ) -> None:
        self._graph, self._settings = graph, settings
        self._lineup = deployment.remotes.line_up(graph, settings)
        choices = {choice.name: choice for choice in self._lineup.choices}
        self.advisors = Advisors(lambda backend: deployment.any_worker(choices[backend]), settings.fallback)
        self._bench = WorkerBench(deployment, choices, cores, served)

    def plan(self, predict: bool = False) -> Plan:
        return choose_plan(self._graph, self._lineup, self.advisors, self._settings, self._bench, predict)

    def close(self) -> None:
        self._bench.close()


def install(
    deployment: Deployment,
    graph: Graph,
    name: str,
    version: str,
    settings: LoadSettings,
    cores: int | None,
    check: Callable[[Plan], None] | None,
) -> Installed:
    """`cores` are those that the workers share, or None on a cluster. A served plan has a `check`."""
    deaths = 0
    with contextlib.closing(
        Planning(deployment, graph, settings, cores, served=check is not None)
    ) as planning:
        while True:  # each round rules some layers out for a backend, or follows a worker's death
            logger.info("Planning %s", name)
            plan = planning.plan()
            if check is not None:
                check(plan)
            wiring, specs = wire(plan, name, plan.backends if settings.fallback else (), version)
            try:
                deployment.add(plan, wiring, specs, settings)
            except LayersFailed as failure:
                planning.advisors.hand_back(failure)
            except WorkerDied as error:
                if (deaths := deaths + 1) == _MOST_DEATHS_WHILE_LOADING:
                    raise BackendError(f"Workers crashed each time that they loaded {name!r}.") from error
            else:
                return Installed(plan, wiring)
