"""What a dialect may say about layers that work with their axes in any order."""

from typing import Protocol, runtime_checkable

from dinfer.ir.dialects.patterns import Permutation, Store
from dinfer.ir.graph import Graph, Layer


class Axes(Protocol):
    def data_operands(self, graph: Graph, layer: Layer) -> int:
        """How many of its first operands are data whose axes its results keep. 0 if their order matters."""

    def before_transpose(self, graph: Graph, layer: Layer, order: Permutation, store: Store) -> Layer:
        """The layer that does to some data what this one does to the data's transpose by `order`."""


@runtime_checkable
class HasAxes(Protocol):
    axes: Axes
