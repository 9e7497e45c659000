"""The workload of a MemCopy layer."""

from dinfer.errors import InputError, UnavailableError
from dinfer.graph import Array
from dinfer.transport.handles import HandleStore
from dinfer.wire.arrays import from_buffer, parse_dtype
from dinfer.wire.generated.workload_pb2 import TensorHandle


class MemCopyWorkload:
    """Turns a handle into a local array. Shared memory is read in place."""

    def __init__(self, store: HandleStore) -> None:
        self._store = store

    def run(self, name: str, handle: TensorHandle) -> Array:
        """The bytes of a stream handle must have reached the store."""
        try:
            return from_buffer(self._bytes(handle), parse_dtype(handle.dtype), tuple(handle.shape))
        except LookupError as error:
            raise UnavailableError(f"The handle of {name!r} is stale: {error}.") from None
        except ValueError as error:
            raise InputError(f"The handle of {name!r} is invalid: {error}.") from None

    def _bytes(self, handle: TensorHandle) -> bytes | memoryview:
        if handle.segment:
            return self._store.segments.read(handle.owner, handle.segment, handle.lease, handle.length)
        return self._store.take(handle) if handle.stream else handle.inline
