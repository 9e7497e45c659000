"""Makes handles for outgoing tensors, and keeps their bytes for as long as they are leased."""

import itertools
import secrets
import time
from collections import Counter
from dataclasses import dataclass

from dinfer.errors import UnavailableError
from dinfer.graph import Array
from dinfer.transport.shared_memory import SegmentPool, SegmentReader
from dinfer.wire.arrays import dtype_name, to_buffer
from dinfer.wire.generated.workload_pb2 import TensorHandle
from dinfer.wire.rpc import CHUNK_BYTES

# Up to this size, protobuf's copies cost less than keeping track of a segment.
MAX_INLINE_ON_HOST_BYTES = 16 << 10
LEASE_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class _Held:
    data: memoryview
    peer: str
    since: float


class HandleStore:
    """One per process that exchanges tensors. It is safe from any thread."""

    def __init__(self) -> None:
        self.owner = secrets.token_hex(8)
        self.segments = SegmentReader()
        self.sent: Counter[str] = Counter()
        self._pool = SegmentPool(self.owner)
        self._leases = itertools.count(1)
        self._held: dict[tuple[str, int], _Held] = {}

    def export(self, array: Array, handle: TensorHandle, peer: str, shares_memory: bool) -> None:
        """Fills in `handle`, by the cheapest way that reaches `peer`."""
        data = to_buffer(array)
        handle.dtype = dtype_name(array.dtype)
        handle.shape.extend(array.shape)
        lease = next(self._leases)
        on_host = shares_memory and len(data) > MAX_INLINE_ON_HOST_BYTES
        segment = self._pool.write(data, lease, peer) if on_host else None
        if segment is None and len(data) <= CHUNK_BYTES:
            handle.inline = bytes(data)
            self.sent["inline"] += 1
            return
        handle.owner, handle.lease, handle.length = self.owner, lease, len(data)
        if segment is None:
            handle.stream = True
            self.hold(handle, data, peer)
        else:
            handle.segment = segment
        self.sent["stream" if segment is None else "shared_memory"] += 1

    @property
    def holds_streams(self) -> bool:
        return bool(self._held)

    def hold(self, handle: TensorHandle, data: memoryview, peer: str) -> None:
        """Keeps a stream handle's bytes, be they on their way to `peer` or just come from it."""
        self._held[handle.owner, handle.lease] = _Held(data, peer, time.monotonic())

    def take(self, handle: TensorHandle) -> memoryview:
        held = self._held.pop((handle.owner, handle.lease), None)
        if held is None:
            raise UnavailableError(
                "A tensor's handle is stale: its lease has ended, or its owner has restarted."
            )
        return held.data

    def release(self, handle: TensorHandle) -> None:
        self._held.pop((handle.owner, handle.lease), None)

    def live(self) -> int:
        return len(self._held) + self._pool.leased()

    def expire(self, lost_peer: str | None = None) -> None:
        """Frees what is overdue, and whatever was for or from a peer that is gone."""
        now = time.monotonic()
        for key, held in list(self._held.items()):
            if held.peer == lost_peer or now - held.since > LEASE_SECONDS:
                self._held.pop(key, None)
        self._pool.retire(LEASE_SECONDS, lost_peer)
        self.segments.unmap_retired(lost_peer)

    def close(self) -> None:
        self._held.clear()
        self._pool.close()
