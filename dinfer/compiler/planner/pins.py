"""Layers that the user has tied to a backend."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from dinfer.compiler.planner.assign import Assignment
from dinfer.errors import ModelError, UsageError, listing
from dinfer.ir.graph import Graph, Layer


def apply_pins(graph: Graph, pins: Mapping[str, str]) -> Graph:
    """A pin is a hint that must be followed."""
    for pattern in pins:
        if not any(_matches(pattern, layer) for layer in graph.layers):
            raise UsageError(
                f"The pin {pattern!r} matches no layer's name or operator. "
                f"The layers are {listing((layer.name for layer in graph.layers), 5)}; "
                f"`dinfer plan --layers` lists all."
            )
    layers = (replace(layer, hint=pin_of(layer, pins) or layer.hint) for layer in graph.layers)
    return replace(graph, layers=tuple(layers)) if pins else graph


def check_pins(assignment: Assignment, pins: Mapping[str, str]) -> None:
    for unit in assignment.units if pins else ():
        for layer in unit.layers:
            if (backend := pin_of(layer, pins)) not in (None, assignment.backends[unit]):
                reason = assignment.refusals[layer.name][str(backend)]
                raise ModelError(
                    f"{layer.name!r} ({layer.op}) is pinned to {backend}, but {reason.rstrip('.')}."
                )


def pin_of(layer: Layer, pins: Mapping[str, str]) -> str | None:
    return next((backend for pattern, backend in pins.items() if _matches(pattern, layer)), None)


def _matches(pattern: str, layer: Layer) -> bool:
    """A name may have brackets in it, and so not match itself as a pattern."""
    names = (layer.name, layer.op, layer.op_type, *layer.origins)
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
