"""split_request, judged by protobuf."""

import random

from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from dinfer.gateway.raw_request import split_request
from dinfer.wire.generated.inference_pb2 import ModelInferRequest as Request

NOISE = random.Random(0).randbytes(50_000)
RAW = 7 << 3 | 2


def varint(number, width=1):
    """Of at least that many bytes."""
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 7 * width), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def delimited(tag, content, tag_width=1, length_width=1):
    return varint(tag, tag_width) + varint(len(content), length_width) + content


LARGE = delimited(RAW, NOISE)
texts = st.text(max_size=4)
usual = st.one_of(
    st.builds(
        Request,
        model_name=texts,
        id=texts,
        parameters=st.dictionaries(texts, st.just({"int64_param": 1}), max_size=1),
        inputs=st.lists(st.fixed_dictionaries({"name": texts, "shape": st.just([2, 3])}), max_size=2),
    ).map(Request.SerializeToString),
    st.sampled_from([0, 1, 127, 128, 16384]).map(lambda size: delimited(RAW, NOISE[:size])),
)
unusual = st.one_of(
    st.builds(
        delimited,
        st.sampled_from([RAW, RAW, 2, 1 << 3 | 2, 3 << 3 | 2, 5 << 3 | 2, 15 << 3 | 2, 99 << 3 | 2]),
        st.binary(max_size=5),
        st.integers(1, 2),
        st.sampled_from([1, 2, 5, 6, 10, 11]),
    ),
    st.sampled_from([b"\x38\x01", b"\x3d1234", b"\x4b" + delimited(RAW, b"in a group") + b"\x4c", b"\x3a"]),
    st.just(bytes([RAW]) + varint(1 << 32)),
    st.just(delimited(RAW, b"a") * 130),
)


def fields(of):
    return st.lists(of, max_size=5).flatmap(lambda small: st.permutations([*small, LARGE]))


def parse_request(data):
    if (parts := split_request(data)) is None:
        return (request := Request.FromString(data)), request.raw_input_contents
    request = Request.FromString(parts[0])
    request.id = parts[1]
    return request, parts[2]


def outcome(parse, data):
    try:
        request, blobs = parse(data)
    except DecodeError:
        return None
    blobs = [bytes(blob) for blob in blobs]
    request.ClearField("raw_input_contents")
    return request.SerializeToString(deterministic=True), blobs


def check(data):
    expected = outcome(lambda data: (request := Request.FromString(data), request.raw_input_contents), data)
    assert outcome(parse_request, data) == outcome(parse_request, memoryview(data)) == expected


@settings(max_examples=30)
@given(fields(usual))
def test_a_usual_requests_tensors_are_not_copied(parts):
    check(data := b"".join(parts))
    assert {blob.obj is data for blob in parse_request(data)[1]} == {True}


@settings(max_examples=120)
@given(fields(usual | unusual))
def test_unusual_encodings(parts):
    check(b"".join(parts))


@settings(max_examples=120)
@given(fields(usual), st.randoms(use_true_random=True))
def test_damage_at_the_starts_of_fields_and_at_the_end(parts, chance):
    parts = [bytearray(part) for part in parts if part]
    part = chance.choice(parts)
    part[chance.randrange(min(len(part), 6))] ^= 1 << chance.randrange(8)
    check(b"".join(parts)[: chance.choice([None, None, -1, -2])])


def test_small_requests():
    for data in (b"", delimited(RAW, b"abc"), b"\x3a"):
        check(data)
