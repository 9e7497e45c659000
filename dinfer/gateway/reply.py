"""A response, with its tensors' bytes kept apart. Protobuf would copy them four times."""

from collections.abc import Sequence
from typing import NamedTuple

from dinfer.wire.generated.inference_pb2 import InferParameter, ModelInferResponse, ModelStreamInferResponse

_RAW, _ID = (
    ModelInferResponse.DESCRIPTOR.fields_by_name[name].number for name in ("raw_output_contents", "id")
)
_STREAMED = ModelStreamInferResponse.DESCRIPTOR.fields_by_name["infer_response"].number
_DELIMITED = 2

FINAL = ModelInferResponse(parameters={"triton_final_response": InferParameter(bool_param=True)})
"""Every response on a stream says so, since no model gives several."""


class Reply(NamedTuple):
    response: ModelInferResponse
    """With neither the id nor the bytes. Other replies may share it."""
    head: bytes
    """The same, serialized."""
    id: str
    blobs: Sequence[memoryview]
    """They may be leased from a worker, so they are not to be kept."""

    def serialized(self) -> bytes:
        return b"".join(self._parts())

    def serialized_for_a_stream(self) -> bytes:
        parts = [*self._parts(), FINAL.SerializeToString()]
        return b"".join([_field_start(_STREAMED, sum(map(len, parts))), *parts])

    def _parts(self) -> list[bytes | memoryview]:
        """Serialized fields may be joined in any order."""
        parts: list[bytes | memoryview] = [self.head]
        if self.id:
            parts += _field_start(_ID, len(encoded := self.id.encode())), encoded
        for blob in self.blobs:
            parts += _field_start(_RAW, len(blob)), blob
        return parts


def _field_start(number: int, length: int) -> bytes:
    start = bytearray((number << 3 | _DELIMITED,))
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return bytes(start)
