"""Gives each layer to the first backend that supports it, and keeps the reason for every refusal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dinfer.errors import ModelError
from dinfer.graph import Graph, Layer
from dinfer.planner.units import Unit, find_bonds, find_units

Refusals: TypeAlias = Mapping[str, Mapping[str, str]]
"""For each backend, in order of preference: its reason by the name of each layer that it refuses."""

_LAYERS_NAMED = 5


@dataclass(frozen=True)
class Assignment:
    units: Sequence[Unit]
    backends: Mapping[Unit, str]
    refusals: Mapping[str, Mapping[str, str]]
    """By layer, then by backend."""
    bonds: Sequence[str]
    """What holds the units together, in words."""


def assign(graph: Graph, layers: Sequence[Layer], refusals: Refusals) -> Assignment:
    bonds = find_bonds(graph, layers)
    units = find_units(graph, layers, bonds)
    stranded = {layer for unit in units if _first_backend(unit, refusals) is None for layer in unit.layers}
    if stranded:
        bonds = [bond for bond in bonds if not (bond.breakable and bond.layers[0] in stranded)]
        units = find_units(graph, layers, bonds)

    chosen: dict[Unit, str] = {}
    reasons: dict[str, dict[str, str]] = {}
    for unit in units:
        for backend, refused in refusals.items():
            culprit = next((layer for layer in unit.layers if layer.name in refused), None)
            if culprit is None:
                chosen[unit] = backend
                break
            shared = f"it must stay with {culprit.name!r} ({culprit.op}), where {refused[culprit.name]}"
            for layer in unit.layers:
                reasons.setdefault(layer.name, {})[backend] = refused.get(layer.name, shared)
    if failed := [unit for unit in units if unit not in chosen]:
        raise _failure(failed, refusals, reasons)
    return Assignment(units, chosen, reasons, list(dict.fromkeys(bond.what for bond in bonds)))


def _first_backend(unit: Unit, refusals: Refusals) -> str | None:
    return next(
        (b for b, refused in refusals.items() if all(x.name not in refused for x in unit.layers)), None
    )


def _failure(units: Sequence[Unit], refusals: Refusals, reasons: Refusals) -> ModelError:
    layers = [
        max(unit.layers, key=lambda layer: sum(layer.name in refused for refused in refusals.values()))
        for unit in units
    ]
    lines = ["Failed to assign a backend to each layer."]
    for layer in layers[:_LAYERS_NAMED]:
        lines.append(f"  {layer.name!r} ({layer.op})")
        lines += [f"    {backend}: {reason}" for backend, reason in reasons[layer.name].items()]
    if len(layers) > _LAYERS_NAMED:
        lines.append(f"  and {len(layers) - _LAYERS_NAMED} more layers")
    return ModelError("\n".join(lines))
