"""Takes a request apart, and leaves its tensors' bytes where they are. Protobuf copies them twice."""

from collections.abc import Sequence

from dinfer.wire.generated.inference_pb2 import ModelInferRequest

Blobs = Sequence[bytes | memoryview]

_MOST_FIELDS = 128  # protobuf is the quicker at passing over more
_DELIMITED = 2
_RAW_TAG, _ID_TAG = (
    ModelInferRequest.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED
    for name in ("raw_input_contents", "id")
)


def split_request(message: bytes | memoryview) -> tuple[bytes, str, Blobs] | None:
    """The rest of its fields, its id and its raw inputs. What is unusual is for protobuf to read or refuse.

    All of a request's own fields have a tag of one byte, and a length.
    """
    others: list[memoryview] = []
    blobs: list[memoryview] = []
    data, start, end, request_id = memoryview(message), 0, len(message), ""
    try:
        for _ in range(_MOST_FIELDS):
            if start >= end:
                return (b"".join(others), request_id, blobs) if blobs and start == end else None
            tag, length, at = data[start], data[start + 1], start + 2
            if length > 0x7F:
                length, at = _read_length(data, start + 1)
            if tag == _RAW_TAG:
                blobs.append(data[at : at + length])
            elif tag == _ID_TAG:
                request_id = str(data[at : at + length], "utf-8")
            elif tag & 0x87 == _DELIMITED:
                others.append(data[start : at + length])
            else:
                break
            start = at + length
    except (IndexError, ValueError):
        pass
    return None


def _read_length(data: memoryview, at: int) -> tuple[int, int]:
    length = 0
    for shift in (0, 7, 14, 21, 28):
        byte, at = data[at], at + 1
        length |= (byte & 0x7F) << shift
        if byte < 0x80:
            return length, at
    raise ValueError
