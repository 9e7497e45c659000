"""Partitions, to and from their protobuf form."""

from dinfer.backend.registry import BackendChoice, option_text
from dinfer.runtime.wire.generated import workload_pb2 as pb
from dinfer.runtime.wire.graphs import GraphDecoder, GraphEncoder
from dinfer.runtime.wiring import Destination, PartitionKey, PartitionSpec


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
