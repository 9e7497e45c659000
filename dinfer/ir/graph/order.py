"""Walks over directed graphs. They use no recursion, since a model can be 20,000 layers deep."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def post_order(
    roots: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], seen: set[Node] | None = None
) -> list[Node]:
    """What can be reached from `roots` and is not in `seen`, each after its neighbours (cycles aside)."""
    seen = set() if seen is None else seen
    order: list[Node] = []
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(neighbours(root)))]
        while stack:
            node, remaining = stack[-1]
            for neighbour in remaining:
                if neighbour not in seen:
                    seen.add(neighbour)
                    stack.append((neighbour, iter(neighbours(neighbour))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order
