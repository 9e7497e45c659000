"""Computes constants while planning."""

from collections.abc import Mapping
from functools import cached_property

from dinfer.backend.discovery import compile_on, discovered
from dinfer.backend.interface import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error
from dinfer.ir.graph import Array, Graph


class Evaluator:
    """Runs subgraphs that have no inputs on the reference kernels, which are loaded at first use."""

    @cached_property
    def _backend(self) -> Backend:
        return discovered(BackendChoice("reference", "reference").create())

    def supports(self, subgraph: Graph) -> bool:
        return not self._backend.support(subgraph)

    def evaluate(self, subgraph: Graph) -> Mapping[str, Array] | None:
        """None if it cannot be done. The layers are then left for an engine to run or to refuse."""
        try:
            return compile_on(self._backend, subgraph).run({}) if self.supports(subgraph) else None
        except Error:
            return None
