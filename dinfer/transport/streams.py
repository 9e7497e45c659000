"""Bytes in chunks, for what is too large for one message."""

from collections.abc import AsyncIterable, Iterator

import numpy as np

from dinfer.errors import InputError
from dinfer.wire.generated.workload_pb2 import Chunk
from dinfer.wire.rpc import CHUNK_BYTES


def split(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


async def join(chunks: AsyncIterable[Chunk], length: int) -> memoryview:
    """At most `length` bytes. If fewer come, the MemCopy that reads them refuses the tensor."""
    buffer, filled = np.empty(length, np.uint8).data, 0
    async for chunk in chunks:
        data = chunk.data
        if filled + len(data) > length:
            raise InputError(f"A stream brought more than the {length} bytes of its handle.")
        buffer[filled : filled + len(data)] = data
        filled += len(data)
    return buffer[:filled]
