"""The synchronous client and its asyncio twin."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Self

import grpc

from dinfer.client import messages
from dinfer.errors import UsageError
from dinfer.graph import Array
from dinfer.wire import rpc
from dinfer.wire.address import is_loopback, split_address
from dinfer.wire.generated.control_pb2 import StatusRequest
from dinfer.wire.generated.inference_pb2 import ModelMetadataRequest

_LONGEST_TIMEOUT_SECONDS = 1e7  # gRPC takes a much longer one to have passed already


class Client:
    """A connection to the server at HOST:PORT. It is safe to use from many threads.

    A failed call raises `dinfer.Error`, whose `code` names the gRPC status. Timeouts are in seconds.
    """

    def __init__(self, address: str) -> None:
        self._address, self._closed = address, False
        self._channel = grpc.insecure_channel(address, _channel_options(address))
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
        with _calling(self._address, self._closed):
            return messages.output_arrays(self._inference.ModelInfer(request, timeout=_bounded(timeout)))

    def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """The model's `name`, `versions`, `platform`, `inputs` and `outputs`."""
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with _calling(self._address, self._closed):
            return messages.metadata_dict(self._inference.ModelMetadata(request, timeout=_bounded(timeout)))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What `dinfer status --json` prints."""
        with _calling(self._address, self._closed):
            return messages.status_dict(self._control.Status(StatusRequest(), timeout=_bounded(timeout)))

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop of its first call."""

    def __init__(self, address: str) -> None:
        self._address, self._closed = address, False
        self._options = _channel_options(address)

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, self._options)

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
        with _calling(self._address, self._closed):
            return messages.output_arrays(
                await self._inference.ModelInfer(request, timeout=_bounded(timeout))
            )

    async def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with _calling(self._address, self._closed):
            return messages.metadata_dict(
                await self._inference.ModelMetadata(request, timeout=_bounded(timeout))
            )

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        control = rpc.Stub(self._channel, rpc.CONTROL_SERVICE)
        with _calling(self._address, self._closed):
            return messages.status_dict(await control.Status(StatusRequest(), timeout=_bounded(timeout)))

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _channel_options(address: str) -> Sequence[tuple[str, int]]:
    """A proxy from the environment could not reach this machine's loopback."""
    return (*rpc.CLIENT_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(split_address(address)[0]))))


def _bounded(timeout: float | None) -> float | None:
    return None if timeout is None or timeout > _LONGEST_TIMEOUT_SECONDS else timeout


def _calling(address: str, closed: bool) -> AbstractContextManager[None]:
    if closed:
        raise UsageError("The client is closed.")
    return rpc.calling(address)
