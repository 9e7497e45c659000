"""The weights that a worker has been sent, by content."""

import asyncio
import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from typing import BinaryIO
from weakref import WeakValueDictionary

import grpc

from dinfer.errors import InputError
from dinfer.ir.graph import MappedFile, Weight
from dinfer.ir.graph.scratch import scratch_file
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated.workload_pb2 import ReadWeightsRequest
from dinfer.runtime.wire.tls import Tls

logger = logging.getLogger(__name__)

_ALIGNMENT = 64
# Workers need have no route to each other, and one whose engine holds the GIL answers only pings.
_CONNECT_SECONDS, _CHUNK_SECONDS = 3.0, 15.0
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
        self.bytes_received = self.bytes_fetched = 0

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
            await asyncio.to_thread(file.flush)
            content = MappedFile(file, "received weights")
        received = {digest: Weight(content, offsets[digest], length) for digest, length in lengths.items()}
        self.bytes_received += sum(lengths.values())
        self._weights.update(received)
        self._keep(content, received)
        return received

    async def fetch(
        self, lengths: Mapping[str, int], address: str, token: str, tls: Tls | None
    ) -> dict[str, Weight]:
        """From another worker. It gives none if that fails, and the coordinator then sends them."""
        # The connection is not the mesh's, which would keep it for good.
        async with rpc.worker_channel(address, tls, grpc.aio) as channel:
            try:
                await asyncio.wait_for(channel.channel_ready(), _CONNECT_SECONDS)
                read = rpc.Stub(channel, rpc.WORKLOAD_SERVICE).ReadWeights
                call = read(ReadWeightsRequest(digests=lengths), metadata=rpc.bearer(token))

                async def next_chunk() -> bytes:
                    chunk = await asyncio.wait_for(call.read(), _CHUNK_SECONDS)
                    return b"" if chunk is grpc.aio.EOF else bytes(chunk.data)

                received = await self.receive(lengths, next_chunk)
            except (grpc.RpcError, TimeoutError, InputError) as error:
                reason = rpc.to_error(error, address) if isinstance(error, grpc.RpcError) else error
                logger.warning(
                    "Cannot get weights from the worker at %s: %s", address, str(reason) or "no answer"
                )
                return {}
        self.bytes_fetched += sum(lengths.values())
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
