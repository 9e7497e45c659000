"""Optional parts of the interface, for backends that drive a device with memory of its own."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from dinfer.backend.interface import Workload
from dinfer.errors import brief
from dinfer.ir.graph import Array

logger = logging.getLogger(__name__)


class Allocator(ABC):
    """A device's memory manager. A handle is whatever it likes."""

    @abstractmethod
    def allocate(self, like: Array) -> Any:
        """A handle with room for an array of this type and shape."""

    @abstractmethod
    def copy_in(self, handle: Any, array: Array) -> None: ...

    @abstractmethod
    def copy_out(self, handle: Any) -> Array: ...

    @abstractmethod
    def release(self, handle: Any) -> None: ...


class DeviceWorkload(Workload):
    """A workload over handles. It copies each tensor in or out once, and releases it whatever happens."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    @abstractmethod
    def execute(self, inputs: Mapping[str, Any], state: MutableMapping[str, Any] | None) -> Mapping[str, Any]:
        """From the inputs' handles to a new handle for each output."""

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        given: dict[str, Any] = {}
        made: Mapping[str, Any] = {}
        try:
            for name, array in inputs.items():
                given[name] = self.allocator.allocate(array)
                self.allocator.copy_in(given[name], array)
            made = self.execute(given, state)
            return {name: self.allocator.copy_out(made[name]) for name in outputs or made}
        finally:
            for handle in (*given.values(), *made.values()):
                try:
                    self.allocator.release(handle)
                except Exception as error:  # the answer is right all the same
                    logger.warning("A device's tensor could not be released: %s", brief(error))
