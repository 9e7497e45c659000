"""Walks from ensembles to the models of their steps. The steps may form a cycle."""

from collections.abc import Callable, Collection, Iterable

StepsOf = Callable[[str], Iterable[str]]


def with_steps(names: Iterable[str], steps_of: StepsOf) -> list[str]:
    """These models and all that they need, each after its own steps."""
    order, seen, walks = [], set[str](), [("", iter(names))]
    while walks:
        if (name := next((each for each in walks[-1][1] if each not in seen), None)) is None:
            order.append(walks.pop()[0])
        else:
            seen.add(name)
            walks.append((name, iter(steps_of(name))))
    return order[:-1]


def owner_of(served: str, names: Collection[str]) -> str:
    """The model of a repository that a step names, since a file's signatures are served as NAME.SIGNATURE."""
    stem = served.rpartition(".")[0]
    return stem if served not in names and stem in names else served
