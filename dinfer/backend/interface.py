"""What a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dinfer.ir.graph import Array, Graph


@dataclass(frozen=True)
class Device:
    """What a backend runs on. Plans are cut to fit its `memory_bytes`, and use its `relative_speed`."""

    name: str
    feature_level: int | None = None
    memory_bytes: int | None = None
    """A model that needs more is cut into stages. With None, a worker reports its machine's."""
    relative_speed: float = 1.0
    """Roughly, against a tuned engine on one core. The planner weighs small partitions by it."""
    caches_in_place: bool = False
    """Whether its workloads have `in_place`. If not, plans leave room for a decoder's cache twice."""


@dataclass(frozen=True)
class Counter:
    """Something that a backend counts. It has a value for each of `cores`, which `multiplier` scales."""

    category: str
    name: str
    description: str = ""
    unit: str = ""
    multiplier: float = 1.0
    cores: int = 1


@dataclass(frozen=True, slots=True)
class LayerTime:
    """When one layer ran, on the clock of `time.monotonic_ns`."""

    name: str
    """The layer's, or those of several that ran as one, joined by " + "."""
    op: str
    """The operator that ran, as the engine calls it."""
    start_ns: int
    end_ns: int


class Workload(ABC):
    """A compiled subgraph."""

    @abstractmethod
    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        """Computes the subgraph's outputs, or at least those named in `outputs`.

        Inputs may be read-only or not contiguous, and are not to be changed. Free dimensions may differ
        at each run. Each result is an array of its tensor's type and rank, even at rank 0. It belongs to
        the caller, so a later run must not overwrite it. Booleans are 0 or 1, and string tensors are
        object arrays of bytes.

        `state` is one sequence's memory: empty at its start, then whatever the last run left there. With
        None, the run starts fresh and leaves nothing.

        Raises InputError when the request's values or shapes are at fault, and TransientError when trying
        again may help. Any other exception is taken to be persistent.
        """

    def in_place(
        self, buffers: Mapping[str, tuple[str, Array]]
    ) -> Callable[[Mapping[str, Array]], Mapping[str, Array]] | None:
        """Optional: gives a function that runs on the other inputs, with a decoder's cache in these buffers.

        Each is by its input's name, with the output that is to be left in it, and that has its shape.
        A workload that cannot gives None, whatever the buffers. Each `run` then gets the last one's cache.
        """
        return None

    def timed(
        self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]
    ) -> AbstractContextManager["Workload"]:
        """Optional: gives a workload for one run of these inputs, whose layers are recorded by the exit.

        By then it must have called `record` for each layer, in order. The workload may be this one. If it
        is another, a sequence's state must suit both. What the entry and the exit take does not count as
        part of the run. If either raises, that is logged and the request is answered all the same.
        """
        return nullcontext(self)


class Backend(ABC):
    """An engine or device. It is registered under the `dinfer.backends` entry point.

    It may be constructed several times in one process, and in other processes than the one that runs it.
    `__init__` may raise UsageError for an option's bad value. Load a driver in `device`.
    """

    summary: ClassVar[str] = ""
    """One line for `dinfer backends`: what it runs."""
    defaults: ClassVar[Mapping[str, bool | int | float | str]] = {}
    """The options that `-O NAME.key=value` can set. Each value is converted to the type of its default."""
    privileged: ClassVar[tuple[str, ...]] = ()
    """The options that can load code or write files. A worker takes them only from whoever starts it."""
    concurrency: ClassVar[int] = 1
    """How many runs one worker may have under way at once."""
    models_take_turns: ClassVar[bool] = True
    """If False, as for an engine on the CPU, `concurrency` applies to each model by itself."""
    resources: ClassVar[Mapping[str, float]] = {}
    """The Ray resources that each of its workers asks for, such as `{"GPU": 1}`."""
    environment: ClassVar[str] = ""
    """The name of the Python environment that its workers run in, if they need their own.

    Install the backend's package both there and beside dinfer. A worker there is a child process, and
    `Workload.timed` and `activate_counters` do not reach it from `dinfer.load` or `dinfer worker`.
    """
    requires: ClassVar[tuple[str, ...]] = ()
    """The modules that it needs from there. Where all are installed, it runs in the current process.

    Import them only inside methods, since the class is also imported where they are missing.
    """

    _has_found_device = False

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options: Mapping[str, Any] = {**self.defaults, **(options or {})}
        self.threads = 1
        """The threads that a workload should use. It is set before each call of `compile`."""

    @abstractmethod
    def support(self, subgraph: Graph) -> Mapping[str, str]:
        """The reason for each layer that this backend cannot run, by the layer's name. It runs the rest.

        Users see the reasons. Refuse every dialect, type and attribute that is not implemented. Constants
        over 4 KiB may read as zeros here.
        """

    @abstractmethod
    def compile(self, subgraph: Graph) -> Workload:
        """Prepares a subgraph made only of layers that `support` accepted.

        It may still hand layers back to other backends, by raising `LayersFailed({layer name: reason})`.
        """

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        """Optional: the types that this engine knows for tensors whose `dtype` is None."""
        return {}

    def device(self) -> Device:
        """Optional: finds the device. If this raises, plans do without the backend.

        It is called on each instance before that is given a subgraph, and may be called again.
        """
        return Device("cpu")

    def counters(self) -> Mapping[Counter, Sequence[float]]:
        """Optional: the present value of each counter, for each of its cores.

        The counters and their order never change, since the order gives their ids. It is called from
        another thread than the runs, and should be quick.
        """
        return {}

    def activate_counters(self, counters: Sequence[Counter], period_seconds: float) -> None:  # noqa: B027
        """Optional: from now on, these counters are read this often. With none, the period is 0.

        To refuse, raise BackendError with the reason. What was active before then stays so.
        """
