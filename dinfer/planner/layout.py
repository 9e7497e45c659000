"""Puts layers back where an earlier plan had them."""

from collections.abc import Mapping, Sequence

from dinfer.errors import ModelError
from dinfer.graph import Graph, Layer
from dinfer.planner.assign import Refusals
from dinfer.planner.saved import SavedPlan
from dinfer.planner.stages import Piece
from dinfer.planner.units import Unit, find_bonds, find_units


def pieces_as_saved(
    graph: Graph, layers: Sequence[Layer], refusals: Refusals, saved: SavedPlan
) -> list[Piece]:
    """Another release's optimizer may leave other layers. One goes where what it was made from was, or else
    with its inputs."""
    by_name = {name: index for index, each in enumerate(saved.partitions) for name in each.layers}
    by_origin = {
        name: index for index, each in enumerate(saved.partitions) for name in each.origins
    } | by_name

    def place(layer: Layer) -> int | None:
        return next((by_origin[name] for name in (layer.name, *layer.origins) if name in by_origin), None)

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
    stages = [saved.partitions[index].stage for index in sorted(members)]
    if set(stages) != set(range(len(saved.stages))):
        raise ModelError("The saved plan has a stage with none of this model's layers; make it again.")
    pieces = [
        Piece(saved.stages[s].backend, s, members[i]) for i, s in zip(sorted(members), stages, strict=True)
    ]
    for piece in pieces:
        _check_supported(piece, refusals[piece.backend])
    return pieces


def _check_supported(piece: Piece, refused: Mapping[str, str]) -> None:
    for layer in (layer for unit in piece.units for layer in unit.layers if layer.name in refused):
        raise ModelError(
            f"The saved plan puts {layer.name!r} ({layer.op}) on {piece.backend}, but here "
            f"{refused[layer.name].rstrip('.')}. Make the plan again."
        )
