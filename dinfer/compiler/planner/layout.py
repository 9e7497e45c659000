"""Puts layers back where an earlier plan had them."""

from collections.abc import Mapping, Sequence

from dinfer.compiler.planner.assign import Refusals
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.units import Unit, find_bonds, find_units
from dinfer.errors import ModelError
from dinfer.ir.graph import Graph, Layer


def pieces_as_saved(
    graph: Graph, layers: Sequence[Layer], refusals: Refusals, saved: SavedPlan
) -> list[Piece]:
    """Another release's optimizer may leave other layers. One goes where what it was made from was, or else
    with its inputs."""
    # A layer that prepares a constant can be in several, and must come before all that read it.
    last_first = list(enumerate(saved.partitions))[::-1]
    places = {name: index for index, each in last_first for name in each.origins}
    places |= {name: index for index, each in last_first for name in each.layers}

    def place(layer: Layer) -> int | None:
        return next((places[name] for name in (layer.name, *layer.origins) if name in places), None)

    bonds = [
        b for b in find_bonds(graph, layers) if not b.breakable or len(set(map(place, b.layers)) - {None}) < 2
    ]
    homes: dict[Unit, int] = {}
    members: dict[int, list[Unit]] = {}
    for unit in find_units(graph, layers, bonds):
        homes[unit] = max(
            [0, *(homes[source] for source in unit.sources), *filter(None, map(place, unit.layers))]
        )
        members.setdefault(homes[unit], []).append(unit)
    stages = [each.stage for index, each in enumerate(saved.partitions) if index in members]
    if len(stages) < len(members) or set(stages) != set(range(len(saved.stages))):
        for state in graph.state:
            users = (*graph.consumers.get(state.before, ()), graph.producers.get(state.after))
            if len({place(layer) for layer in users if layer} - {None}) > 1:
                raise ModelError(
                    f"The saved plan cuts between layers that share the state {state.before!r}. "
                    f"Ask for a number of stages in its place."
                )
        raise ModelError("The saved plan's stages do not hold this model's layers. Make the plan again.")
    pieces = [
        Piece(saved.stages[s].backend, s, members[i]) for i, s in zip(sorted(members), stages, strict=True)
    ]
    for piece in pieces:
        if piece.backend not in refusals:
            raise ModelError(f"The saved plan needs the backend {piece.backend!r}, which is absent here.")
        _check_supported(piece, refusals[piece.backend])
    return pieces


def _check_supported(piece: Piece, refused: Mapping[str, str]) -> None:
    for layer in (layer for unit in piece.units for layer in unit.layers if layer.name in refused):
        raise ModelError(
            f"The saved plan puts {layer.name!r} ({layer.op}) on {piece.backend}, but here "
            f"{refused[layer.name].rstrip('.')}. Make the plan again."
        )
