"""Unique names for layers and tensors."""

from collections.abc import Iterable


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
