"""What the coordinator publishes to a gateway."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.errors import NotFoundError, UnavailableError, listing
from dinfer.runtime.router import Replicas
from dinfer.runtime.wiring import Wiring


@dataclass(frozen=True)
class Routes:
    wiring: Wiring
    replicas: Replicas
    problem: str = ""
    """Set if a stage has no worker that could load it."""


@dataclass(frozen=True)
class RoutingTable:
    version: int = 0
    """It is 0 until the first models are loaded."""
    plans: Mapping[str, Routes] = field(default_factory=dict)
    """By plan id."""
    workers: Mapping[str, str] = field(default_factory=dict)
    """Each worker's address, by its id."""
    replacements: int = 0

    @property
    def models(self) -> Mapping[str, Routes]:
        return {routes.wiring.name: routes for routes in self.plans.values()}

    def find(self, name: str, version: str) -> Routes:
        routes = self.models.get(name)
        if routes is None and not self.version:
            raise UnavailableError("The server is still loading its models.")
        if routes is None:
            raise NotFoundError(f"There is no model {name[:200]!r}; this server has {listing(self.models)}.")
        if version and version != routes.wiring.version:
            raise NotFoundError(f"{name!r} has no version {version[:40]!r}; it has {routes.wiring.version}.")
        return routes
