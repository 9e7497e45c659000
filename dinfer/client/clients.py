"""The synchronous client and its asyncio twin."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import grpc

from dinfer.client import messages
from dinfer.graph import Array
from dinfer.wire import rpc
from dinfer.wire.address import split_address
from dinfer.wire.generated.control_pb2 import StatusRequest
from dinfer.wire.generated.inference_pb2 import ModelMetadataRequest


class Client:
    """A connection to the server at HOST:PORT. It is safe to use from many threads.

    A failed call raises `dinfer.Error`, whose `code` names the gRPC status. Timeouts are in seconds.
    """

    def __init__(self, address: str) -> None:
        split_address(address)
        self._address = address
        self._channel = grpc.insecure_channel(address, rpc.CLIENT_OPTIONS)
        self._inference = rpc.Stub(self._channel, rpc.INFERENCE_SERVICE)
        self._control = rpc.Stub(self._channel, rpc.CONTROL_SERVICE)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Gives the outputs named, or all of them. Strings come back as object arrays of bytes."""
        request = messages.infer_request(model, inputs, version, outputs)
        with rpc.calling(self._address):
            return messages.output_arrays(self._inference.ModelInfer(request, timeout=timeout))

    def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """The model's `name`, `versions`, `platform`, `inputs` and `outputs`."""
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with rpc.calling(self._address):
            return messages.metadata_dict(self._inference.ModelMetadata(request, timeout=timeout))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What `dinfer status --json` prints."""
        with rpc.calling(self._address):
            return messages.status_dict(self._control.Status(StatusRequest(), timeout=timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop of its first call."""

    def __init__(self, address: str) -> None:
        split_address(address)
        self._address = address

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, rpc.CLIENT_OPTIONS)

    @cached_property
    def _inference(self) -> rpc.Stub:
        return rpc.Stub(self._channel, rpc.INFERENCE_SERVICE)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        request = messages.infer_request(model, inputs, version, outputs)
        with rpc.calling(self._address):
            return messages.output_arrays(await self._inference.ModelInfer(request, timeout=timeout))

    async def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with rpc.calling(self._address):
            return messages.metadata_dict(await self._inference.ModelMetadata(request, timeout=timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        control = rpc.Stub(self._channel, rpc.CONTROL_SERVICE)
        with rpc.calling(self._address):
            return messages.status_dict(await control.Status(StatusRequest(), timeout=timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
