"""A workload that answers its requests itself, as a Python model does."""

from abc import abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from dinfer import _core
from dinfer.backend import Workload
from dinfer.errors import BackendError
from dinfer.ir.graph import Array


class Schedule(NamedTuple):
    """Which requests a program is given together."""

    most_rows: int = 0
    """With 0, each comes alone."""
    delay: float = 0.0
    """The seconds that a request may wait for others."""
    preferred: Sequence[int] = ()
    """Numbers of rows that end the delay."""
    ragged: Sequence[str] = ()
    """The inputs whose rows need not have the same shape."""
    slots: int = 0
    """How many sequences it may have at once, or 0 for any number. Further ones wait for a slot."""


class Program(Workload):
    """It is given a list of requests. It may answer each later, or in parts, and call other models."""

    schedule: Schedule
    thread: _core.ProgramThread | None = None
    """Where `execute` is called, unless that is waiting in it already."""
    config: str
    """Its model's configuration in JSON, as its own code has completed it."""

    @abstractmethod
    def execute(self, requests: list[_core.Exchange]) -> None:
        """It is called once at a time, unless it waits for a call that leads back to its own model.

        An exception fails those of the requests that have not ended.
        """

    @abstractmethod
    def close(self) -> None:
        """It has been unloaded."""

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        raise BackendError("A Python model runs only on a server's workers.")
