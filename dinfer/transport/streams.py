"""Bytes in chunks, for what is too large for one message."""

from collections.abc import AsyncIterable, Iterator

import numpy as np

from dinfer.errors import InputError
from dinfer.wire.generated.workload_pb2 import Chunk
from dinfer.wire.rpc import CHUNK_BYTES

# How a serialized Chunk begins if it is full. Going round protobuf saves two copies at each end.
_FULL = Chunk(data=bytes(CHUNK_BYTES)).SerializeToString()[:-CHUNK_BYTES]


def split(data: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES]


def chunks_of(data: memoryview) -> Iterator[bytes]:
    """Serialized."""
    for part in split(data):
        yield _FULL + part if len(part) == CHUNK_BYTES else Chunk(data=bytes(part)).SerializeToString()


async def join(chunks: AsyncIterable[bytes], length: int) -> memoryview:
    """At most `length` bytes. If fewer come, the MemCopy that reads them refuses the tensor."""
    buffer, filled = np.empty(length, np.uint8).data, 0
    async for chunk in chunks:
        full = len(chunk) == len(_FULL) + CHUNK_BYTES and chunk.startswith(_FULL)
        data = memoryview(chunk)[len(_FULL) :] if full else Chunk.FromString(chunk).data
        if filled + len(data) > length:
            raise InputError(f"A stream brought more than the {length} bytes of its handle.")
        buffer[filled : filled + len(data)] = data
        filled += len(data)
    return buffer[:filled]
