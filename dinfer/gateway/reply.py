"""A response, with its tensors' bytes kept apart. Protobuf would copy them four times."""

from collections.abc import Sequence
from typing import NamedTuple

from dinfer.wire.generated.inference_pb2 import ModelInferResponse, ModelStreamInferResponse

_RAW = ModelInferResponse.DESCRIPTOR.fields_by_name["raw_output_contents"].number
_STREAMED = ModelStreamInferResponse.DESCRIPTOR.fields_by_name["infer_response"].number
_DELIMITED = 2


class Reply(NamedTuple):
    response: ModelInferResponse
    blobs: Sequence[memoryview]
    """They may be leased from a worker, so they are not to be kept."""

    def serialized(self) -> bytes:
        return b"".join(self._parts())

    def serialized_for_a_stream(self) -> bytes:
        parts = self._parts()
        return b"".join([_field_start(_STREAMED, sum(map(len, parts))), *parts])

    def _parts(self) -> list[bytes | memoryview]:
        parts: list[bytes | memoryview] = [self.response.SerializeToString()]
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
