"""The tests themselves."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import pytest

from dinfer.backend import Backend
from dinfer.backend.discovery import compile_on, discovered
from dinfer.backend.registry import BackendChoice
from dinfer.compiler.network import graph_of
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner import Plan, make_plan
from dinfer.testing.layers.cases import CASES, FREE_CASES, LAYER_NAME, Case
from dinfer.testing.layers.catalogue import BATCH
from dinfer.testing.layers.contract import CheckedWorkload

# The layers around the one under test, such as transposes, run here if the backend refuses them.
_HELPER = BackendChoice("the reference, as a helper", "reference")
_AS_BUILT = Optimization(enabled=False)


class LayerTests:
    """Tries the common layers on one backend. pytest runs any subclass whose name begins with Test:

        class TestMyBackend(LayerTests):
            backend = "mine"

    A layer that the backend refuses is skipped, with its reason.
    """

    backend: ClassVar[str]
    """The name of an installed backend."""
    options: ClassVar[Mapping[str, Any]] = {}
    """Its options, without its name before them."""

    def test_some_layer_is_supported(self) -> None:
        """Or the suite would pass by skipping everything."""
        reasons = set()
        for case in CASES:
            if (reason := self._refusal(self._plan(case))) is None:
                return
            reasons.add(reason)
        pytest.fail(f"{self.backend} refused all {len(CASES)} layers: {'; '.join(sorted(reasons)[:5])}")

    @pytest.mark.parametrize("case", CASES, ids=[case.id for case in CASES])
    def test_layer(self, case: Case) -> None:
        self._try(case, batches=(BATCH, BATCH))

    @pytest.mark.parametrize("case", FREE_CASES, ids=[case.id for case in FREE_CASES])
    def test_free_dimension(self, case: Case) -> None:
        self._try(case, batches=(3, 1, 4))

    def _try(self, case: Case, batches: Sequence[int]) -> None:
        plan = self._plan(case)
        if (reason := self._refusal(plan)) is not None:
            pytest.skip(f"{self.backend}: {reason}")
        steps = [
            (
                part.subgraph,
                CheckedWorkload(compile_on(self._instance(part.backend), part.subgraph), part.subgraph),
            )
            for part in plan.partitions
        ]
        for seed, batch in enumerate(batches):
            request = case.request(seed, batch)
            values = dict(request)
            for subgraph, workload in steps:
                values |= workload.run({name: values[name] for name in subgraph.inputs})
            case.check(request, [values[name] for name in plan.graph.outputs])

    def _plan(self, case: Case) -> Plan:
        choices = [BackendChoice(self.backend, self.backend), _HELPER]
        return make_plan(graph_of(case.network), choices, self._instance, optimization=_AS_BUILT)

    def _refusal(self, plan: Plan) -> str | None:
        return plan.refusals.get(LAYER_NAME, {}).get(self.backend)

    @classmethod
    @cache
    def _instance(cls, name: str) -> Backend:
        """One for all the tests of a class, as a device may allow no more."""
        choice = _HELPER if name == _HELPER.name else BackendChoice(name, name, cls.options)
        return discovered(choice.create())
