"""One partition's cache for a group of streams."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dinfer.backend import Workload
from dinfer.ir.graph import Array, Graph, Shape, State
from dinfer.ir.graph.decoder import Decoder

Arrays = Mapping[str, Array]


class CacheTensor(NamedTuple):
    before: str
    after: str
    dtype: np.dtype[Any]
    empty: Shape
    """Its shape for one row and no token."""

    @classmethod
    def of(cls, graph: Graph, state: State) -> Self:
        dtype, shape = graph.tensors[state.before].dtype, state.initial_shape
        assert dtype is not None
        assert shape is not None
        return cls(state.before, state.after, dtype, shape)

    def shape(self, rows: int, columns: int) -> Shape:
        return (rows * self.empty[0], *(size or columns for size in self.empty[1:]))

    def part(self, row: int, columns: slice) -> tuple[slice, ...]:
        first = row * self.empty[0]
        return (slice(first, first + self.empty[0]), *(slice(None) if n else columns for n in self.empty[1:]))


class InPlaceCache:
    """Each tensor has room for every stream's whole context, but only pages with tokens take memory."""

    def __init__(self, workload: Workload, tensors: Sequence[CacheTensor], decoder: Decoder) -> None:
        self._workload, self._tensors = workload, tensors
        self._memory, self._buffers = [], []
        for tensor in tensors:
            shape = tensor.shape(decoder.max_streams, decoder.max_context)
            memory = mmap.mmap(-1, math.prod(shape) * tensor.dtype.itemsize, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_NOHUGEPAGE)
            self._memory.append(memory)
            self._buffers.append(np.frombuffer(memory, tensor.dtype).reshape(shape))
        self._slots: list[int | None] = [None] * decoder.max_streams
        """By row."""
        self._runs: dict[tuple[int, int], Callable[[Arrays], Arrays] | None] = {}
        """By first row and number of rows."""

    def run(self, inputs: Arrays, slots: Sequence[int], lengths: Sequence[int]) -> Arrays:
        for row, slot in enumerate(self._slots):
            if slot is not None and not lengths[slot]:
                self._free(row)
        for slot in slots:
            if slot not in self._slots:
                self._slots[self._slots.index(None)] = slot
        for row, slot in enumerate(slots if len(slots) > 1 else ()):
            if self._slots[row] != slot:
                self._swap(row, self._slots.index(slot), lengths)
        if (rows := (self._slots.index(slots[0]), len(slots))) not in self._runs:
            self._runs[rows] = self._workload.in_place(
                {
                    tensor.before: (
                        tensor.after,
                        buffer[rows[0] * tensor.empty[0] :][: rows[1] * tensor.empty[0]],
                    )
                    for tensor, buffer in zip(self._tensors, self._buffers, strict=True)
                }
            )
        run = self._runs[rows]
        assert run is not None
        return run(inputs)

    def _swap(self, one: int, other: int, lengths: Sequence[int]) -> None:
        """`one` may be free."""
        slots = self._slots
        displaced, moved = (
            slice(0 if (slot := slots[row]) is None else lengths[slot]) for row in (one, other)
        )
        for tensor, buffer, memory in zip(self._tensors, self._buffers, self._memory, strict=True):
            spare = buffer[tensor.part(one, displaced)].copy()
            buffer[tensor.part(one, moved)] = buffer[tensor.part(other, moved)]
            self._release(memory, other)
            buffer[tensor.part(other, displaced)] = spare
        slots[one], slots[other] = slots[other], slots[one]

    def _free(self, row: int) -> None:
        self._slots[row] = None
        for memory in self._memory:
            self._release(memory, row)

    def _release(self, memory: mmap.mmap, row: int) -> None:
        """Gives the system the pages that lie wholly within the row."""
        size, page = len(memory) // len(self._slots), mmap.PAGESIZE
        start, end = -(-row * size // page) * page, (row + 1) * size // page * page
        if start < end:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)


class AppendedCache:
    """One step's outputs are the next step's inputs. They are joined anew only when its streams change."""

    def __init__(self, workload: Workload, tensors: Sequence[CacheTensor], decoder: Decoder) -> None:
        self._workload, self._tensors, self._pads_on_the_left = workload, tensors, not decoder.in_place
        self._batches: dict[tuple[int, ...], list[Array]] = {}
        """By the slots of their rows. Each slot is in one."""

    def run(self, inputs: Arrays, slots: Sequence[int], lengths: Sequence[int]) -> Arrays:
        key = tuple(slots)
        for batch in list(self._batches):
            is_in_the_way = batch != key and len(batch) > 1 and not set(batch).isdisjoint(key)
            if is_in_the_way or not all(lengths[slot] for slot in batch):
                self._split(batch, lengths)
        past = self._batches.pop(key) if key in self._batches else self._join(key, lengths)
        results = self._workload.run(
            {**inputs, **{t.before: a for t, a in zip(self._tensors, past, strict=True)}}
        )
        self._batches[key] = [results[tensor.after] for tensor in self._tensors]
        return results

    def _columns(self, length: int) -> slice:
        return slice(-length, None) if self._pads_on_the_left else slice(length)

    def _split(self, batch: tuple[int, ...], lengths: Sequence[int]) -> None:
        """Tensor by tensor, as in the next, so that the cache is never held twice."""
        arrays = self._batches.pop(batch)
        rows = {row: self._batches.setdefault((slot,), []) for row, slot in enumerate(batch) if lengths[slot]}
        for tensor in self._tensors:
            array = arrays.pop(0)
            for row, own in rows.items():
                own.append(array[tensor.part(row, self._columns(lengths[batch[row]]))].copy())

    def _join(self, slots: tuple[int, ...], lengths: Sequence[int]) -> list[Array]:
        rows = {row: self._batches.pop((slot,)) for row, slot in enumerate(slots) if lengths[slot]}
        columns, joined = max(lengths[slot] for slot in slots), []
        for tensor in self._tensors:
            joined.append(np.zeros(tensor.shape(len(slots), columns), tensor.dtype))
            for row, own in rows.items():
                joined[-1][tensor.part(row, self._columns(lengths[slots[row]]))] = own.pop(0)
        return joined
