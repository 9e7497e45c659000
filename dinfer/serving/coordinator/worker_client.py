"""The coordinator's calls to one worker."""

import contextlib
import json
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np

from dinfer import timers
from dinfer.backend import Device
from dinfer.errors import Error, LayersFailed, UnavailableError
from dinfer.ir.graph import Graph
from dinfer.runtime.encoding import encode_partition
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import split_address
from dinfer.runtime.wire.arrays import parse_dtype
from dinfer.runtime.wire.generated import workload_pb2 as pb
from dinfer.runtime.wire.generated.link_pb2 import Frame
from dinfer.runtime.wire.graphs import GraphEncoder, chunks_of
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wire.version import PROTOCOL_VERSION, check_versions
from dinfer.runtime.wiring import PartitionSpec

_PROBE_SECONDS = 1.5
_QUICK_SECONDS = 15.0
_SUPPORT_SECONDS = 600.0


class WorkerClient:
    def __init__(self, address: str, token: str, standalone: bool, tls: Tls | None = None) -> None:
        split_address(address)
        self.address = address
        self.standalone = standalone
        """Whether it is a `dinfer worker`, which outlives the deployment and sets its own threads."""
        self._channel = rpc.worker_channel(address, tls)
        self._stub = rpc.Stub(self._channel, rpc.WORKLOAD_SERVICE)
        self._metadata = rpc.bearer(token)
        self._plans: set[str] = set()
        self._closed = False
        try:
            self.info = self.describe()
            check_versions(f"The worker at {address}", self.info.protocol_version, PROTOCOL_VERSION)
        except Error:
            self._channel.close()
            raise
        self._found = {(each.key.plan_id, each.key.index) for each in self.info.partitions}

    def describe(self) -> pb.WorkerInfo:
        info: pb.WorkerInfo = self._call("Describe", pb.DescribeRequest())
        return info

    def device(self) -> Device:
        return Device(**{field.name: value for field, value in self._call("Discover", None).ListFields()})

    def is_still_there(self, wait: bool = False) -> bool:
        """Whether the same worker answers, and still has its plans. Asking keeps those loaded.

        With `wait`, a connection that has broken gets the time to be made again.
        """
        return self._renew(_PROBE_SECONDS, wait)

    def wait_for_notice(self) -> str:
        """Why the worker is to stop. It raises if the worker dies, freezes or is cut off first."""
        return str(self._call("AwaitNotice", None, None).reason)

    def dismiss(self) -> None:
        self._call("Dismiss", None)

    def wait_until_lost(self) -> None:
        """Holds a link open, which gRPC ends if the worker dies, freezes or is cut off."""
        ended = threading.Event()

        def frames() -> Iterator[Frame]:
            yield Frame(hello=f"coordinator {secrets.token_hex(8)}")
            period = timers.RENEWAL.seconds if self.standalone else None  # no other worker's plans expire
            # A renewal has no deadline, since an engine may keep the GIL. Pings tell that from a freeze.
            while not ended.wait(period) and self._renew(None):
                pass

        with contextlib.suppress(grpc.RpcError, ValueError):  # the latter once the channel is closed
            for _ in self._stub.Execute(frames(), metadata=self._metadata):
                pass
        ended.set()

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        return dict(self._call("Support", _without_weights(subgraph), _SUPPORT_SECONDS).refusals)

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        reply = self._call("InferTypes", _without_weights(subgraph), _SUPPORT_SECONDS)
        return {name: parse_dtype(dtype) for name, dtype in reply.dtypes.items()}

    def load(self, spec: PartitionSpec, threads: int, hand_back: bool = False, source: str = "") -> None:
        """One that an earlier coordinator loaded stays as it is. The worker at `source` has its weights."""
        self._plans.add(spec.key.plan_id)
        if (spec.key.plan_id, spec.key.position) in self._found:
            return
        encoder = GraphEncoder(digests=True)
        partition = encode_partition(spec, encoder)
        partition.threads, partition.hand_back = threads, hand_back
        missing: SimpleQueue[list[str]] = SimpleQueue()

        def requests() -> Iterator[pb.LoadRequest]:
            yield pb.LoadRequest(partition=partition, protocol_version=PROTOCOL_VERSION, source=source)
            for digest in missing.get():
                yield from (
                    pb.LoadRequest(weight_chunk=chunk) for chunk in chunks_of(encoder.weights[digest])
                )

        try:
            with self._calling():
                for reply in self._stub.Load(requests(), metadata=self._metadata):
                    if reply.failed_layers:
                        raise LayersFailed(dict(reply.failed_layers), self.info.backend, spec.key.model)
                    missing.put(list(reply.missing_digests))
        finally:
            missing.put([])  # frees gRPC's sending thread if no reply came

    def program_config(self, plan_id: str) -> dict[str, Any]:
        """Of a Python model that is loaded here, after its `auto_complete_config`."""
        return dict(json.loads(self._call("ReadConfig", pb.ReadConfigRequest(plan_id=plan_id)).config))

    def adopt(self, plan_ids: Iterable[str]) -> None:
        """It renews and unloads these, as it does those that it has loaded."""
        self._plans.update(plan_ids)

    def connect(self, other: "WorkerClient") -> None:
        self._call("Connect", pb.ConnectRequest(address=other.address))

    def forget(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            self._call("Connect", pb.ConnectRequest(address=address, forget=True))

    def unload(self, plan_id: str) -> None:
        self._found = {key for key in self._found if key[0] != plan_id}
        self._call("Unload", pb.UnloadRequest(plan_id=plan_id), _PROBE_SECONDS)
        self._plans.discard(plan_id)

    def close(self, unload: bool = True) -> None:
        with contextlib.suppress(Error):
            for plan_id in list(self._plans) if self.standalone and unload and not self._closed else ():
                self.unload(plan_id)
        self._closed = True
        self._channel.close()

    def _renew(self, seconds: float | None, wait: bool = False) -> bool:
        request = pb.DescribeRequest(plans_in_use=list(self._plans), brief=True)
        try:
            info = self._call("Describe", request, seconds, wait)
        except Error:
            return False
        return info.id == self.info.id and not info.expired_plans

    def _call(
        self, method: str, request: Any, seconds: float | None = _QUICK_SECONDS, wait: bool = False
    ) -> Any:
        with self._calling():
            call = getattr(self._stub, method)
            return call(request, metadata=self._metadata, timeout=seconds, wait_for_ready=wait)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Another thread may close this at any moment. gRPC then cancels a call, or raises ValueError."""
        try:
            with rpc.calling(self.address):
                yield
        except (Error, ValueError):
            if self._closed:
                raise UnavailableError(f"The worker at {self.address} has been given up.") from None
            raise


def _without_weights(graph: Graph) -> pb.SupportRequest:
    return pb.SupportRequest(graph=GraphEncoder(digests=False).graph(graph))
