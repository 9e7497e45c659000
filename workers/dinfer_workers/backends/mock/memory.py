"""The mock device's memory."""

import copy
from dataclasses import dataclass
from typing import Any

from dinfer.backend import Allocator, BackendError
from dinfer.ir.graph import Array


@dataclass(eq=False)
class MockTensor:
    value: Any = None


class MockMemory(Allocator):
    """It really copies, and counts all that it does."""

    def __init__(self) -> None:
        self.allocations = self.copies_in = self.copies_out = 0
        self.live: set[MockTensor] = set()

    def allocate(self, like: Array) -> MockTensor:
        self.allocations += 1
        self.live.add(handle := MockTensor())
        return handle

    def copy_in(self, handle: MockTensor, array: Array) -> None:
        self.copies_in += 1
        self._checked(handle).value = copy.copy(array)

    def copy_out(self, handle: MockTensor) -> Array:
        self.copies_out += 1
        array: Array = copy.copy(self._checked(handle).value)
        return array

    def release(self, handle: MockTensor) -> None:
        self.live.remove(self._checked(handle))
        handle.value = None

    def _checked(self, handle: MockTensor) -> MockTensor:
        if handle not in self.live:
            raise BackendError("a tensor was used after its release")
        return handle
