"""Parses a request and leaves its tensors' bytes where they are. Protobuf would copy them twice."""

from collections.abc import Sequence

from dinfer.wire.generated.inference_pb2 import ModelInferRequest

Blobs = Sequence[bytes | memoryview]

_WORTH_IT_BYTES = 48 << 10
_MOST_FIELDS = 128  # protobuf is the quicker at passing over more
_DELIMITED = 2
_RAW_TAG = ModelInferRequest.DESCRIPTOR.fields_by_name["raw_input_contents"].number << 3 | _DELIMITED


def parse_request(data: bytes | memoryview) -> tuple[ModelInferRequest, Blobs]:
    """Gives its raw input contents apart. Whatever is unusual is left to protobuf, to read or refuse."""
    if len(data) >= _WORTH_IT_BYTES and (parts := _split(memoryview(data))):
        return ModelInferRequest.FromString(b"".join(parts[0])), parts[1]
    request = ModelInferRequest.FromString(data)  # type: ignore[arg-type]
    return request, request.raw_input_contents


def _split(data: memoryview) -> tuple[list[memoryview], list[memoryview]] | None:
    """The other fields, and the blobs. All of a request's own fields have a tag of one byte, and a length."""
    others: list[memoryview] = []
    blobs: list[memoryview] = []
    start, end = 0, len(data)
    for _ in range(_MOST_FIELDS):
        if start == end:
            return (others, blobs) if blobs else None
        tag, at, length = data[start], start + 1, 0
        if tag & 0x87 != _DELIMITED:
            return None
        for shift in (0, 7, 14, 21, 28):
            if at == end:
                return None
            byte, at = data[at], at + 1
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if byte >= 0x80 or at + length > end:
            return None
        if tag == _RAW_TAG:
            blobs.append(data[at : at + length])
        else:
            others.append(data[start : at + length])
        start = at + length
    return None
