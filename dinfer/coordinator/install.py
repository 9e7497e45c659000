"""From a graph to a plan that is loaded on workers."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from dinfer.coordinator.deployment import Deployment, WorkerDied
from dinfer.errors import BackendError, LayersFailed
from dinfer.graph import Graph
from dinfer.planner import Plan, make_plan
from dinfer.planner.place import Sizing
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import Wiring, wire

logger = logging.getLogger(__name__)

_MOST_DEATHS_WHILE_LOADING = 3


class Installed(NamedTuple):
    plan: Plan
    wiring: Wiring


def install(
    deployment: Deployment,
    graph: Graph,
    name: str,
    version: str,
    settings: LoadSettings,
    size: Callable[[Plan], Sizing],
) -> Installed:
    """`size` may also refuse a plan, by raising."""
    listed = deployment.remotes.choose(graph, settings.backends, settings.options)
    choices = {choice.name: choice for choice in listed}
    advisors = Advisors(lambda backend: deployment.any_worker(choices[backend]), settings.fallback)
    deaths = 0
    while True:  # each round rules some layers out for a backend, or follows a worker's death
        logger.info("Planning %s", name)
        plan = make_plan(graph, listed, advisors, settings.stages, settings.shapes, settings.optimization)
        wiring, specs = wire(plan, name, listed if settings.fallback else (), version)
        try:
            deployment.add(plan, wiring, specs, choices, size(plan), hand_back=settings.fallback)
        except LayersFailed as failure:
            advisors.hand_back(failure)
        except WorkerDied as error:
            if (deaths := deaths + 1) == _MOST_DEATHS_WHILE_LOADING:
                raise BackendError(f"Workers crashed each time that they loaded {name!r}.") from error
        else:
            return Installed(plan, wiring)
