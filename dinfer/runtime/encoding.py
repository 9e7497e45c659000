"""The runtime's messages and partitions, to and from their protobuf form."""

import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from dinfer.backend.registry import BackendChoice, option_text
from dinfer.errors import TransientError, brief, from_code
from dinfer.graph import Array
from dinfer.runtime.messages import (
    Cancel,
    EndSequence,
    Execute,
    Failure,
    Message,
    Notice,
    Request,
    RequestId,
    Result,
)
from dinfer.runtime.tracing import Trace
from dinfer.runtime.wiring import Destination, PartitionKey, PartitionSpec
from dinfer.transport.memcopy import MemCopyWorkload
from dinfer.wire.generated import workload_pb2 as pb
from dinfer.wire.graphs import GraphDecoder, GraphEncoder
from dinfer.wire.spans import decode_spans, encode_spans

Export = Callable[[Array, pb.TensorHandle], None]

_ITINERARIES_KEPT = 1024


def encode_message(message: Message, proto: pb.Message, export: Export) -> None:
    if isinstance(message, Execute):
        request, execute = message.request, proto.execute
        _set_id(execute.id, request.id)
        key = request.model, request.version, request.plan_id, message.partition
        execute.MergeFromString(_itinerary(key, request.route, request.outputs))
        if request.deadline is not None:
            execute.seconds_left = request.deadline - time.monotonic()
        if request.priority or request.sequence or request.trace_context or request.watched or request.layers:
            execute.priority, execute.sequence = request.priority, request.sequence
            execute.trace_context, execute.watched = request.trace_context, request.watched
            execute.sequence_continues, execute.layers = request.sequence_continues, request.layers
        _encode_cargo(message, execute, export)
    elif isinstance(message, Result):
        _set_id(proto.result.id, message.id)
        _encode_cargo(message, proto.result, export)
    elif isinstance(message, Failure):
        _set_id(proto.failure.id, message.id)
        proto.failure.code, proto.failure.text = message.error.code, brief(message.error)
        proto.failure.host, proto.failure.transient = message.host, isinstance(message.error, TransientError)
        proto.failure.spans.extend(encode_spans(message.spans))
    elif isinstance(message, Notice):
        _set_id(proto.notice.id, message.request)
        proto.notice.event = pb.Notice.Event.ValueType(message.event)
        proto.notice.host, proto.notice.peer = message.host, message.peer
    elif isinstance(message, EndSequence):
        proto.end_sequence.driver, proto.end_sequence.sequence = message.driver, message.sequence
    else:
        _set_id(proto.cancel, message.id)


@lru_cache(_ITINERARIES_KEPT)
def _itinerary(key: tuple[str, str, str, int], route: tuple[str, ...], outputs: tuple[str, ...]) -> bytes:
    """The part of an Execute that request after request has."""
    return pb.Execute(
        partition=encode_key(PartitionKey(*key)), route=route, outputs=outputs
    ).SerializeToString()


def _encode_cargo(message: Execute | Result, proto: pb.Execute | pb.Result, export: Export) -> None:
    proto.queue_ns, proto.compute_ns = message.queue_ns, message.compute_ns
    if trace := message.trace:
        proto.trace.source, proto.trace.sent_ns = trace.source, trace.sent_ns
        if trace.source_partition is not None:
            proto.trace.source_partition = trace.source_partition
        proto.trace.spans.extend(encode_spans(trace.spans))
    for name, array in message.tensors.items():
        if array is None:
            proto.tensors[name].absent = True
        else:
            export(array, proto.tensors[name])


def _decode_trace(proto: pb.Execute | pb.Result) -> Trace:
    trace = proto.trace
    return Trace(
        trace.source,
        trace.source_partition if trace.HasField("source_partition") else None,
        decode_spans(trace.spans),
        trace.sent_ns,
        {
            name: "shared_memory" if handle.segment else "stream" if handle.stream else "inline"
            for name, handle in proto.tensors.items()
        },
    )


def decode_message(proto: pb.Message, memcopy: MemCopyWorkload) -> Message:
    match proto.WhichOneof("kind"):
        case "execute":
            key, tensors = (execute := proto.execute).partition, _copy_in(execute.tensors, memcopy)
            request = Request(
                _get_id(execute.id),
                key.model,
                key.version,
                key.plan_id,
                tuple(execute.route),
                tuple(execute.outputs),
                time.monotonic() + execute.seconds_left if execute.HasField("seconds_left") else None,
                execute.priority,
                execute.sequence,
                execute.trace_context,
                execute.watched,
                execute.sequence_continues,
                execute.layers,
            )
            trace = _decode_trace(execute) if execute.HasField("trace") else None
            return Execute(request, key.index, tensors, execute.queue_ns, execute.compute_ns, trace)
        case "result":
            tensors = _copy_in((result := proto.result).tensors, memcopy)
            trace = _decode_trace(result) if result.HasField("trace") else None
            return Result(_get_id(result.id), tensors, result.queue_ns, result.compute_ns, trace)
        case "failure":
            failure = proto.failure
            error = (
                TransientError(failure.text) if failure.transient else from_code(failure.code, failure.text)
            )
            return Failure(id_of(proto), error, failure.host, decode_spans(failure.spans))
        case "notice":
            return Notice(proto.notice.event, proto.notice.host, id_of(proto), proto.notice.peer)
        case "end_sequence":
            return EndSequence(proto.end_sequence.driver, proto.end_sequence.sequence)
    return Cancel(id_of(proto))


def _copy_in(handles: Mapping[str, pb.TensorHandle], memcopy: MemCopyWorkload) -> dict[str, Any]:
    return {name: None if (each := handles[name]).absent else memcopy.run(name, each) for name in handles}


def handles_of(proto: pb.Message) -> Mapping[str, pb.TensorHandle]:
    return proto.execute.tensors if proto.HasField("execute") else proto.result.tensors


def id_of(proto: pb.Message) -> RequestId:
    kind = proto.WhichOneof("kind")
    return _get_id(proto.cancel if kind in ("cancel", "end_sequence", None) else getattr(proto, str(kind)).id)


def _get_id(proto: pb.RequestId) -> RequestId:
    return RequestId(proto.driver, proto.number, proto.attempt)


def _set_id(proto: pb.RequestId, request: RequestId) -> None:
    proto.driver, proto.number, proto.attempt = request


def encode_key(key: PartitionKey) -> pb.PartitionKey:
    return pb.PartitionKey(model=key.model, version=key.version, plan_id=key.plan_id, index=key.position)


def encode_partition(spec: PartitionSpec, encoder: GraphEncoder) -> pb.Partition:
    return pb.Partition(
        key=encode_key(spec.key),
        subgraph=encoder.graph(spec.subgraph),
        destinations=[
            pb.Destination(stage=s, partition=p, tensors=names) for s, p, names in spec.destinations
        ],
        results=spec.results,
        fallbacks=[
            pb.BackendChoice(
                name=c.name, kind=c.kind, options={k: option_text(v) for k, v in c.options.items()}
            )
            for c in spec.fallbacks
        ],
    )


def decode_partition(proto: pb.Partition, decoder: GraphDecoder) -> PartitionSpec:
    return PartitionSpec(
        PartitionKey(proto.key.model, proto.key.version, proto.key.plan_id, proto.key.index),
        decoder.graph(proto.subgraph),
        tuple(Destination(item.stage, item.partition, tuple(item.tensors)) for item in proto.destinations),
        tuple(proto.results),
        tuple(BackendChoice(choice.name, choice.kind, dict(choice.options)) for choice in proto.fallbacks),
    )
