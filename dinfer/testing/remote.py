"""Faults in workers, as declarative rules over gRPC."""

from collections.abc import Sequence
from typing import Any, Self

import grpc

from dinfer.errors import UsageError
from dinfer.runtime.faults.endpoint import OPTIONAL_FIELDS, PLAIN_FIELDS
from dinfer.runtime.faults.rules import Call, FaultControl, Rule
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import split_address
from dinfer.runtime.wire.generated import faults_pb2 as pb
from dinfer.runtime.wire.tls import Tls, channel_credentials, worker_tls
from dinfer.runtime.wire.tokens import configured_token, control_token, user_token
from dinfer.runtime.wire.version import PROTOCOL_VERSION

_ANSWER_SECONDS = 20.0


class RemoteFaults(FaultControl):
    """The faults of a server's workers, or of a `dinfer worker`. It must allow fault injection.

    `backend` or `worker` (an id from its status) picks among a server's workers. Each counts its own calls.
    For a standalone worker, `tls` defaults to the files in DINFER_WORKER_TLS.
    """

    def __init__(
        self,
        address: str,
        *,
        backend: str = "",
        worker: str = "",
        standalone: bool = False,
        tls: Tls | None = None,
    ) -> None:
        split_address(address)
        self._address, self._backend, self._worker = address, backend, worker
        if standalone or tls is None:
            self._channel = rpc.worker_channel(address, (tls or worker_tls()) if standalone else None)
        else:
            self._channel = grpc.secure_channel(address, channel_credentials(tls), rpc.WORKER_CLIENT_OPTIONS)
        self._stub = rpc.Stub(self._channel, rpc.WORKLOAD_SERVICE if standalone else rpc.CONTROL_SERVICE)
        self._metadata = rpc.bearer(control_token() or (user_token() if standalone else configured_token()))

    def _add(self, rule: Rule) -> None:
        if rule.stub is not None or not isinstance(rule.error, str):
            raise UsageError("A remote fault is only data: it takes no stub, and its error is a kind's name.")
        fields = {name: getattr(rule, name) for name in PLAIN_FIELDS + OPTIONAL_FIELDS}
        self._send(add=pb.FaultRule(delay_seconds=rule.delay, **fields))

    def fake_device(
        self, name: str, feature_level: int | None = None, memory_bytes: int | None = None
    ) -> None:
        self._send(fake_device=pb.Device(name=name, feature_level=feature_level, memory_bytes=memory_bytes))

    def fake_older_worker(self, protocol_version: int = PROTOCOL_VERSION - 1) -> None:
        """The worker claims this version, so a coordinator that has not met it yet refuses it."""
        self._send(fake_protocol_version=protocol_version)

    def reset(self) -> None:
        self._send(reset=True)

    @property
    def calls(self) -> Sequence[Call]:
        return [Call(call.stage, call.subject) for call in self._send().calls]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.reset()
        finally:
            self.close()

    def _send(self, **change: Any) -> pb.FaultsReply:
        request = pb.FaultsRequest(backend=self._backend, worker_id=self._worker, **change)
        with rpc.calling(self._address):
            reply: pb.FaultsReply = self._stub.Faults(
                request, metadata=self._metadata, timeout=_ANSWER_SECONDS
            )
        return reply
