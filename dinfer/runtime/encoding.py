"""The runtime's messages and partitions, to and from their protobuf form."""

import time
from collections.abc import Callable, Mapping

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


def encode_message(message: Message, proto: pb.Message, export: Export) -> None:
    if isinstance(message, Execute):
        request, execute = message.request, proto.execute
        _set_id(execute.id, request.id)
        key = execute.partition
        key.model, key.version, key.plan_id, key.index = (
            request.model,
            request.version,
            request.plan_id,
            message.partition,
        )
        execute.route.extend(request.route)
        execute.outputs.extend(request.outputs)
        if request.deadline is not None:
            execute.seconds_left = request.deadline - time.monotonic()
        execute.priority, execute.sequence = request.priority, request.sequence
        execute.trace_context, execute.watched = request.trace_context, request.watched
        if request.sequence_continues or request.layers:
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


def _encode_cargo(message: Execute | Result, proto: pb.Execute | pb.Result, export: Export) -> None:
    proto.queue_ns, proto.compute_ns = message.queue_ns, message.compute_ns
    if trace := message.trace:
        proto.trace.source, proto.trace.sent_ns = trace.source, trace.sent_ns
        if trace.source_partition is not None:
            proto.trace.source_partition = trace.source_partition
        proto.trace.spans.extend(encode_spans(trace.spans))
    for name, array in message.tensors.items():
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
    tensors = {name: memcopy.run(name, handle) for name, handle in handles_of(proto).items()}
    request_id = id_of(proto)
    match proto.WhichOneof("kind"):
        case "execute":
            execute, key = proto.execute, proto.execute.partition
            request = Request(
                request_id,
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
            trace = _decode_trace(execute) if request.trace_context and execute.HasField("trace") else None
            return Execute(request, key.index, tensors, execute.queue_ns, execute.compute_ns, trace)
        case "result":
            result = proto.result
            trace = _decode_trace(result) if result.HasField("trace") else None
            return Result(request_id, tensors, result.queue_ns, result.compute_ns, trace)
        case "failure":
            failure = proto.failure
            error = (
                TransientError(failure.text) if failure.transient else from_code(failure.code, failure.text)
            )
            return Failure(request_id, error, failure.host, decode_spans(failure.spans))
        case "notice":
            return Notice(proto.notice.event, proto.notice.host, request_id, proto.notice.peer)
        case "end_sequence":
            return EndSequence(proto.end_sequence.driver, proto.end_sequence.sequence)
    return Cancel(request_id)


def handles_of(proto: pb.Message) -> Mapping[str, pb.TensorHandle]:
    return proto.execute.tensors if proto.HasField("execute") else proto.result.tensors


def id_of(proto: pb.Message) -> RequestId:
    kind = proto.WhichOneof("kind")
    found = proto.cancel if kind in ("cancel", "end_sequence", None) else getattr(proto, str(kind)).id
    return RequestId(found.driver, found.number, found.attempt)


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
