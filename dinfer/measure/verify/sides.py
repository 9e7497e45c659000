"""The two sides of a comparison, and one run on either."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from dinfer.backend.registry import parse_choices
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.lineup import AUTO, default_backends
from dinfer.compiler.planner.settings import Constraints
from dinfer.errors import BackendError, InputError, LimitError, ModelError, UsageError
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Array, Graph
from dinfer.measure.verify.difference import EXACT, difference
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.model import Model

Load: TypeAlias = Callable[[Graph, str, LoadSettings], Model]
"""From a graph, a name for it and settings, to a model in this process or on workers."""

_AS_ORDERED = Constraints(keep_slivers=True)
FAILURES = (BackendError, InputError, LimitError, ModelError)
"""The errors that are about what was run. Any other, such as a lost worker, ends the comparison."""

_REPEATS = 3


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    outputs: Mapping[str, Array]
    varying: frozenset[str]
    """The outputs that are random: they change from one run to the next."""


@dataclass(frozen=True)
class Side:
    backends: tuple[str, ...]
    """The names that the user gave for it. `settings` has more, for the layers that these refuse."""
    settings: LoadSettings
    model_name: str
    loader: Load

    def load(self, graph: Graph) -> Model:
        return self.loader(graph, self.model_name, self.settings)

    def run(self, graph: Graph, inputs: Mapping[str, Array]) -> Outcome:
        with self.load(graph) as model:
            return outcome_of(model, inputs)

    def uncut(self) -> "Side":
        return replace(self, settings=replace(self.settings, stages=None))

    def plain(self) -> "Side":
        """It runs a graph as it is given."""
        return replace(
            self, settings=replace(self.uncut().settings, shapes=None, optimization=Optimization(False))
        )


def make_sides(
    graph: Graph, name: str, load: Load, settings: LoadSettings, against: Sequence[str]
) -> tuple[Side, Side]:
    """Each side hands what it refuses to the other, so such a layer runs on one backend twice.

    That shows in the plans, and the layer is then not counted. A backend that fails is never replaced.
    """
    tested, trusted = (_entries(each) for each in (settings.backends or default_backends(graph), against))
    if AUTO in (*tested, *trusted):
        raise UsageError(
            f"Name the backends to compare; `dinfer plan -c {AUTO}` shows which it would choose."
        )

    def side(own: Mapping[str, str], other: Mapping[str, str]) -> Side:
        entries = list(dict.fromkeys([*own.values(), *other.values()]))
        entries += [backend for backend in default_backends(graph) if backend not in {*own, *other}]
        return Side(
            tuple(own),
            replace(settings, backends=entries, fallback=False, constraints=_AS_ORDERED),
            name,
            load,
        )

    return side(tested, trusted), side(trusted, tested).plain()


def outcome_of(model: Model, inputs: Mapping[str, Array]) -> Outcome:
    """A dialect takes any custom operator to be possibly random, so only more runs can tell."""
    graph = model.plan.graph
    outputs = model.run(inputs)
    may_vary = any(Trait.RANDOM in get_dialect(graph.dialect).traits(graph, layer) for layer in graph.layers)
    varying = {
        name
        for _ in range(_REPEATS * may_vary)
        for name, again in model.run(inputs).items()
        if isinstance(again, np.ndarray) and not EXACT.admits(difference(again, outputs[name]))
    }
    return Outcome(model.plan, outputs, frozenset(varying))


def homes(plan: Plan) -> dict[str, str]:
    """The backend of each layer."""
    return {layer.name: each.backend for each in plan.partitions for layer in each.subgraph.layers}


def _entries(backends: str | Sequence[str]) -> dict[str, str]:
    """Each backend's entry for `-c`, by its name."""
    return {c.name: c.name if c.name == c.kind else f"{c.name}={c.kind}" for c in parse_choices(backends)}
