"""The backends that a plan may use, from what the user named."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dinfer.backend.registry import BackendChoice, check_installed, installed, parse_choices
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.python import PYTHON
from dinfer.ir.graph import Graph

AUTO = "auto"
JUDGE = "reference"

_NOT_FOR_SPEED = ("mock", "tosa", PYTHON, JUDGE)


@dataclass(frozen=True)
class Lineup:
    choices: Sequence[BackendChoice]
    """In order of preference."""
    searched: Sequence[str] = ()
    """Those that `auto` measures against each other."""
    unnamed: Collection[str] = ()
    """The searched ones that `auto` found by itself, so that nobody will miss one that is absent."""


def default_backends(graph: Graph, remote: Collection[str] = ()) -> list[str]:
    return list(dict.fromkeys([*_for_graphs(remote), get_dialect(graph.dialect).engine, JUDGE]))


def line_up(
    graph: Graph,
    names: str | Sequence[str] | None,
    options: Mapping[str, Any] | None,
    remote: Collection[str] = (),
    pinned: Collection[str] = (),
) -> Lineup:
    """`remote` are the backends of standalone workers, and `pinned` those that pins name."""
    given = parse_choices(default_backends(graph, remote) if names is None else names)
    kinds = {choice.name: choice.kind for choice in given}
    searched, unnamed = [], []
    if kinds.pop(AUTO, None):
        unnamed = [] if kinds else [k for k in installed() if k not in (*_NOT_FOR_SPEED, *remote)]
        searched = list(kinds) or [*_for_graphs(remote), *unnamed]
        # What the search does not move stays with the backends whose answers are the measure.
        kinds = {name: kinds.get(name, name) for name in (*default_backends(graph), *searched)}
    kinds |= {name: name for name in pinned if name not in kinds}
    check_installed(kind for name, kind in kinds.items() if name not in remote)
    choices = parse_choices([f"{name}={kind}" for name, kind in kinds.items()], options)
    return Lineup(choices, searched, set(unnamed) - {*default_backends(graph), *pinned})


def _for_graphs(remote: Collection[str]) -> list[str]:
    return [name for name in remote if name != PYTHON]
