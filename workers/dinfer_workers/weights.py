"""The weights that a worker has been sent, by content."""

import asyncio
import hashlib
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import BinaryIO
from weakref import WeakValueDictionary

from dinfer.errors import InputError
from dinfer.graph import MappedFile, Weight

_ALIGNMENT = 64
_LOADS_KEPT, _BYTES_KEPT = 16, 1 << 30


class WeightStore:
    """Weights lie in files with no name, which no crash can leak.

    One stays while a loaded partition uses it. Those of the latest loads stay longer, to be loaded again.
    """

    def __init__(self) -> None:
        self._weights: WeakValueDictionary[str, Weight] = WeakValueDictionary()
        self._latest: deque[Mapping[str, Weight]] = deque(maxlen=_LOADS_KEPT)
        self.bytes_received = 0

    def find(self, digest: str) -> Weight | None:
        return self._weights.get(digest)

    async def receive(
        self, lengths: Mapping[str, int], next_chunk: Callable[[], Awaitable[bytes]]
    ) -> dict[str, Weight]:
        """Reads the weights with these digests, in order. No chunk spans two of them."""
        offsets = {}
        with tempfile.TemporaryFile(prefix="dinfer-") as file:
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
        self._latest.append(received)
        while sum(weight.length for load in self._latest for weight in load.values()) > _BYTES_KEPT:
            self._latest.popleft()
        return received


async def _copy(next_chunk: Callable[[], Awaitable[bytes]], length: int, file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while length > 0 and (chunk := await next_chunk()):
        digest.update(chunk)
        file.write(chunk)
        length -= len(chunk)
    return digest.hexdigest()
