"""Unique names for layers and tensors."""

from collections.abc import Iterable, Iterator

from dinfer.ir.graph.graph import Graph


class UniqueNames:
    """Hands out names, adding a number to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name


def names_in(graph: Graph) -> Iterator[str]:
    """Those inside bodies too, which a name outside may not repeat."""
    yield from graph.tensors
    for layer in graph.layers:
        yield layer.name
        for body in layer.bodies:
            yield from names_in(body)
