"""Gives each layer to its hinted backend or else the first that supports it, and keeps every reason."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dinfer.compiler.planner.units import Unit, find_bonds, find_units
from dinfer.errors import ModelError
from dinfer.ir.graph import Graph, Layer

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


def assign(
    graph: Graph, layers: Sequence[Layer], refusals: Refusals, is_pinned: Callable[[Layer], bool]
) -> Assignment:
    bonds = find_bonds(graph, layers)
    units = find_units(graph, layers, bonds)
    stranded = {layer for unit in units if _is_held_back(unit, refusals) for layer in unit.layers}
    if stranded:
        bonds = [bond for bond in bonds if not (bond.breakable and bond.layers[0] in stranded)]
        units = find_units(graph, layers, bonds)

    chosen: dict[Unit, str] = {}
    reasons: dict[str, dict[str, str]] = {}
    for unit in units:
        for backend in _candidates(unit, refusals):
            refused = refusals[backend]
            culprit = next((layer for layer in unit.layers if layer.name in refused), None)
            if culprit is None:
                chosen[unit] = backend
                break
            shared = f"it must stay with {culprit.name!r} ({culprit.op}), where {refused[culprit.name]}"
            for layer in unit.layers:
                reasons.setdefault(layer.name, {})[backend] = refused.get(layer.name, shared)
        if unit in chosen:
            _explain_hints(unit, chosen[unit], refusals, reasons, is_pinned)
    if failed := [unit for unit in units if unit not in chosen]:
        raise _failure(failed, refusals, reasons)
    return Assignment(units, chosen, reasons, list(dict.fromkeys(bond.what for bond in bonds)))


def _candidates(unit: Unit, refusals: Refusals) -> list[str]:
    hints = [layer.hint for layer in unit.layers if layer.hint is not None and layer.hint in refusals]
    return list(dict.fromkeys([*hints, *refusals]))


def _is_held_back(unit: Unit, refusals: Refusals) -> bool:
    """Whether staying together leaves its layers with no backend, or one of them without its hinted one."""
    able = (b for b in _candidates(unit, refusals) if all(x.name not in refusals[b] for x in unit.layers))
    backend = next(able, None)
    wishes = [(layer.name, layer.hint) for layer in unit.layers if layer.hint and layer.hint in refusals]
    return backend is None or any(hint != backend and name not in refusals[hint] for name, hint in wishes)


def _explain_hints(
    unit: Unit,
    backend: str,
    refusals: Refusals,
    reasons: dict[str, dict[str, str]],
    is_pinned: Callable[[Layer], bool],
) -> None:
    """Adds the reasons that lie in a hint, for the backends that were passed over and did not refuse."""
    leader = next((layer for layer in unit.layers if layer.hint == backend), None)
    for layer in unit.layers:
        if layer.hint is not None and layer.hint not in refusals:
            reasons.setdefault(layer.name, {})[layer.hint] = "it is hinted, but is not among the backends"
        if leader is None:
            continue
        why = "the layer" if layer.hint == backend else f"it must stay with {leader.name!r}, which"
        how = "pinned" if is_pinned(leader) else "hinted"
        earlier = list(refusals)[: list(refusals).index(backend)]
        for other in (*earlier, layer.hint):
            if other is not None and other != backend:
                reason = refusals.get(other, {}).get(layer.name, f"{why} is {how} to {backend}")
                reasons.setdefault(layer.name, {}).setdefault(other, reason)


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
