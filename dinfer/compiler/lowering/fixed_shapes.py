"""For targets that have no free dimensions."""

from collections.abc import Mapping
from dataclasses import replace

from dinfer.ir.graph import Graph, Shape


def with_input_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The other tensors keep the shapes that they had, which a lowering works out anew."""
    fixed = {name: replace(graph.tensors[name], shape=shape) for name, shape in shapes.items()}
    return replace(graph, tensors={**graph.tensors, **fixed})
