"""A bound on the memory that one connection's calls take while they wait on their client or handler."""

from dinfer.errors import LimitError


class Budget:
    __slots__ = ("_size", "left")

    def __init__(self, size: int) -> None:
        self._size = self.left = size

    def take(self, size: int) -> None:
        """It refuses, since calls that waited for one another's memory could wait for ever."""
        if size > self.left:
            raise LimitError(
                f"This connection has over {self._size} bytes of requests and answers on their way; "
                "make fewer calls at once, or read the answers."
            )
        self.left -= size
