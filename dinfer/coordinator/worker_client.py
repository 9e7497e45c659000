"""The coordinator's calls to one worker."""

import contextlib
from collections.abc import Iterator, Mapping
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np

from dinfer.errors import Error
from dinfer.graph import Graph
from dinfer.runtime.encoding import encode_partition
from dinfer.runtime.wiring import PartitionSpec
from dinfer.transport.streams import split
from dinfer.wire import rpc
from dinfer.wire.address import split_address
from dinfer.wire.arrays import parse_dtype
from dinfer.wire.generated import workload_pb2 as pb
from dinfer.wire.graphs import GraphEncoder

_QUICK_SECONDS = 15.0
_SUPPORT_SECONDS = 600.0


class WorkerClient:
    def __init__(self, address: str, token: str, standalone: bool) -> None:
        split_address(address)
        self.address = address
        self.standalone = standalone
        """Whether it is a `dinfer worker`, which outlives the deployment and sets its own threads."""
        self._channel = grpc.insecure_channel(address, rpc.WORKER_CLIENT_OPTIONS)
        self._stub = rpc.Stub(self._channel, rpc.WORKLOAD_SERVICE)
        self._metadata = rpc.bearer(token)
        self._plans: set[str] = set()
        try:
            self.info = self.describe()
        except Error:
            self._channel.close()
            raise

    def describe(self) -> pb.WorkerInfo:
        info: pb.WorkerInfo = self._call("Describe", pb.DescribeRequest())
        return info

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        return dict(self._call("Support", _without_weights(subgraph), _SUPPORT_SECONDS).refusals)

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        reply = self._call("InferTypes", _without_weights(subgraph), _SUPPORT_SECONDS)
        return {name: parse_dtype(dtype) for name, dtype in reply.dtypes.items()}

    def load(self, spec: PartitionSpec, threads: int | None) -> None:
        encoder = GraphEncoder(digests=True)
        partition = encode_partition(spec, encoder)
        partition.threads = threads or 0
        missing: SimpleQueue[list[str]] = SimpleQueue()

        def requests() -> Iterator[pb.LoadRequest]:
            yield pb.LoadRequest(partition=partition)
            for digest in missing.get():
                yield from (
                    pb.LoadRequest(weight_chunk=part) for part in split(encoder.weights[digest].view())
                )

        self._plans.add(spec.key.plan_id)
        try:
            with rpc.calling(self.address):
                for reply in self._stub.Load(requests(), metadata=self._metadata):
                    missing.put(list(reply.missing_digests))
        finally:
            missing.put([])  # frees gRPC's sending thread if no reply came

    def connect(self, other: "WorkerClient") -> None:
        self._call("Connect", pb.ConnectRequest(address=other.address))

    def close(self) -> None:
        """Unloads what it loaded."""
        with contextlib.suppress(Error):
            for plan_id in self._plans if self.standalone else ():
                self._call("Unload", pb.UnloadRequest(plan_id=plan_id))
        self._channel.close()

    def _call(self, method: str, request: Any, seconds: float = _QUICK_SECONDS) -> Any:
        with rpc.calling(self.address):
            return getattr(self._stub, method)(request, metadata=self._metadata, timeout=seconds)


def _without_weights(graph: Graph) -> pb.SupportRequest:
    return pb.SupportRequest(graph=GraphEncoder(digests=False).graph(graph))
