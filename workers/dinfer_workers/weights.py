"""The weights that a worker has been sent, by content."""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from typing import BinaryIO
from weakref import WeakValueDictionary

from dinfer.errors import InputError
from dinfer.ir.graph import MappedFile, Weight
from dinfer.ir.graph.scratch import scratch_file

_ALIGNMENT = 64
# Each file takes a descriptor.
_FILES_KEPT, _BYTES_KEPT = 128, 1 << 30


class WeightStore:
    """Weights lie in files with no name, which no crash can leak.

    One stays while a loaded partition uses it. Those that loads last asked for stay longer, for the next.
    """

    def __init__(self) -> None:
        self._weights: WeakValueDictionary[str, Weight] = WeakValueDictionary()
        self._latest: OrderedDict[MappedFile, dict[str, Weight]] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes_received = 0

    def find(self, digest: str) -> Weight | None:
        weight = self._weights.get(digest)
        if weight is not None and isinstance(weight.source, MappedFile):
            self._keep(weight.source, {digest: weight})
        return weight

    async def receive(
        self, lengths: Mapping[str, int], next_chunk: Callable[[], Awaitable[bytes]]
    ) -> dict[str, Weight]:
        """Reads the weights with these digests, in order. No chunk spans two of them."""
        offsets = {}
        with scratch_file(sum(lengths.values())) as file:
            for digest, length in lengths.items():
                offsets[digest] = file.seek(-file.tell() % _ALIGNMENT, 1)
                if await _copy(next_chunk, length, file) != digest:
                    raise InputError(
                        f"The weight {digest[:12]} arrived damaged, or its file changed meanwhile."
                    )
                self.bytes_received += length
            await asyncio.to_thread(file.flush)
            content = MappedFile(file, "received weights")
        received = {digest: Weight(content, offsets[digest], length) for digest, length in lengths.items()}
        self._weights.update(received)
        self._keep(content, received)
        return received

    def _keep(self, file: MappedFile, weights: Mapping[str, Weight]) -> None:
        if file.size > _BYTES_KEPT:
            return
        with self._lock:
            self._latest.setdefault(file, {}).update(weights)
            self._latest.move_to_end(file)
            while len(self._latest) > _FILES_KEPT or sum(each.size for each in self._latest) > _BYTES_KEPT:
                self._latest.popitem(last=False)


async def _copy(next_chunk: Callable[[], Awaitable[bytes]], length: int, file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while length > 0 and (chunk := await next_chunk()):
        digest.update(chunk)
        file.write(chunk)
        length -= len(chunk)
    return digest.hexdigest()
