"""Spans, to and from their protobuf form."""

from collections.abc import Iterable
from typing import cast, get_args

from dinfer.runtime.telemetry.spans import Span, SpanKind
from dinfer.runtime.wire.generated import telemetry_pb2 as pb

_KINDS = frozenset(get_args(SpanKind))


def encode_spans(spans: Iterable[Span]) -> list[pb.Span]:
    return [pb.Span(**span._asdict()) for span in spans]


def decode_spans(protos: Iterable[pb.Span]) -> list[Span]:
    return [
        Span(
            cast(SpanKind, proto.kind),
            proto.name,
            proto.host,
            proto.partition if proto.HasField("partition") else None,
            proto.request,
            proto.start_ns,
            proto.end_ns,
            proto.op,
            proto.bytes,
            proto.way,
            proto.source,
            proto.source_partition if proto.HasField("source_partition") else None,
            proto.sent_ns,
        )
        for proto in protos
        if proto.kind in _KINDS
    ]
