"""The rules that every graph obeys, whatever its format."""

from collections.abc import Container

from dinfer.errors import ModelError
from dinfer.ir.graph.graph import Graph


def check_dataflow(graph: Graph, outer: Container[str] = ()) -> None:
    """Each tensor has one source, which comes before its uses. `outer` is what a body may capture."""
    known = {*graph.inputs, *graph.constants, *(state.before for state in graph.state)}
    for layer in graph.layers:
        for name in layer.reads:
            if name in known or name in outer:
                continue
            if name in graph.producers:
                raise ModelError(f"layer {layer.name!r} reads {name!r} before it is computed")
            raise ModelError(f"layer {layer.name!r} reads {name!r}, which nothing produces")
        for name in layer.writes:
            if name in known:
                raise ModelError(f"layer {layer.name!r} writes {name!r}, which already has a value")
            known.add(name)
    for name in graph.outputs:
        if name not in known and name not in outer:
            raise ModelError(f"nothing produces the output {name!r}")
