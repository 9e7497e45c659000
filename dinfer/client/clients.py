"""The synchronous client and its asyncio twin."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import grpc

from dinfer.client import messages
from dinfer.client.status import status_dict
from dinfer.errors import TokenError, UsageError
from dinfer.ir.graph import Array
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import is_loopback, split_address
from dinfer.runtime.wire.generated.control_pb2 import StatusRequest
from dinfer.runtime.wire.generated.inference_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelMetadataRequest,
    RepositoryModelUnloadRequest,
)
from dinfer.runtime.wire.tls import Tls, channel_credentials
from dinfer.runtime.wire.tokens import CONTROL_VARIABLE, checked, configured_token, control_token

_LONGEST_TIMEOUT_SECONDS = 1e7  # gRPC takes a much longer one to have passed already


class _Connection:
    _api: Any

    def __init__(
        self, address: str, *, token: str | None = None, tls: Tls | bool | str | os.PathLike[str] = False
    ) -> None:
        """`token` defaults to DINFER_TOKEN. `tls` is True (the system's roots), a CA's file, or a Tls."""
        # A proxy from the environment could not reach this machine's loopback.
        proxy = "grpc.enable_http_proxy", int(not is_loopback(split_address(address)[0]))
        self._address, self._options, self._closed = address, (*rpc.CLIENT_OPTIONS, proxy), False
        self._metadata = rpc.bearer(
            configured_token() if token is None else token and checked(token, "token=")
        )
        self._has_own_token = token is not None
        files = tls if isinstance(tls, Tls) else Tls(ca=None if isinstance(tls, bool) else tls)
        self._credentials = channel_credentials(files) if tls else None
        self._begun: set[tuple[str, int | str]] = set()
        self._owners: dict[str, str] = {}  # for each model that shares its sequences, the first of the group

    @cached_property
    def _channel(self) -> Any:
        if self._credentials is None:
            return self._api.insecure_channel(self._address, self._options)
        return self._api.secure_channel(self._address, self._credentials, self._options)

    @cached_property
    def _inference(self) -> rpc.Stub:
        return rpc.Stub(self._channel, rpc.INFERENCE_SERVICE)

    @cached_property
    def _control(self) -> rpc.Stub:
        return rpc.Stub(self._channel, rpc.CONTROL_SERVICE)

    @contextlib.contextmanager
    def _calling(self, timeout: float | None) -> Iterator[dict[str, Any]]:
        """Gives the call's arguments."""
        if self._closed:
            raise UsageError("The client is closed.")
        bounded = None if timeout is None or timeout > _LONGEST_TIMEOUT_SECONDS else timeout
        try:
            yield {"timeout": bounded, "metadata": self._metadata}
        except grpc.RpcError as failure:
            raise rpc.to_error(failure, self._address) from None

    @contextlib.contextmanager
    def _controlling(self, timeout: float | None) -> Iterator[dict[str, Any]]:
        token = None if self._has_own_token else control_token()
        try:
            with self._calling(timeout) as call:
                yield call | ({"metadata": rpc.bearer(token)} if token else {})
        except TokenError:
            raise TokenError(
                f"{self._address} refused the token. Loading and unloading need its control token, or if it "
                f"has none its token; set {CONTROL_VARIABLE} to that."
            ) from None

    @contextlib.contextmanager
    def _stepping(
        self, request: ModelInferRequest, sequence: int | str | None, starts: bool | None, ends: bool
    ) -> Iterator[None]:
        if sequence is None:
            if starts or ends:
                raise UsageError("sequence_start and sequence_end need a sequence.")
            yield
            return
        key = self._key(request.model_name, sequence)
        starts = key not in self._begun if starts is None else starts
        messages.set_step(request, sequence, starts, ends)
        self._begun.add(key)
        try:
            yield
        except BaseException:
            if starts:  # so the next step is a start again. After any other failure it must not be.
                self._begun.discard(self._key(request.model_name, sequence))
            raise
        if ends:
            self._begun.discard(self._key(request.model_name, sequence))

    def _key(self, model: str, sequence: int | str) -> tuple[str, int | str]:
        return self._owners.get(model, model), sequence

    def _outputs(self, request: ModelInferRequest, response: ModelInferResponse) -> dict[str, Array]:
        """In the order in which they were asked for, which a server need not keep."""
        if (models := messages.sequence_models(response)) and response.model_name not in self._owners:
            self._owners.update(dict.fromkeys(models, models[0]))
            self._begun.update([self._key(*key) for key in self._begun.copy()])
        arrays = messages.output_arrays(response)
        return {each.name: arrays[each.name] for each in request.outputs if each.name in arrays} | arrays


class Client(_Connection):
    """A connection to the server at HOST:PORT. It is safe to use from many threads.

    A failed call raises `dinfer.Error`, whose `code` names the gRPC status. Timeouts are in seconds.
    """

    _api = grpc

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        sequence: int | str | None = None,
        sequence_start: bool | None = None,
        sequence_end: bool = False,
    ) -> dict[str, Array]:
        """Gives the outputs named, or all of them. Strings come back as object arrays of bytes.

        This client's first request with a `sequence` starts it, unless `sequence_start` says otherwise.
        """
        request = messages.infer_request(model, inputs, version, outputs, priority)
        with self._stepping(request, sequence, sequence_start, sequence_end), self._calling(timeout) as call:
            return self._outputs(request, self._inference.ModelInfer(request, **call))

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        sequence: int | str | None = None,
        sequence_start: bool | None = None,
        sequence_end: bool = False,
    ) -> Iterator[dict[str, Array]]:
        """Gives each answer of a decoupled model as it comes. Closing the iterator cancels the request."""
        request = messages.infer_request(model, inputs, version, outputs, priority)
        with self._stepping(request, sequence, sequence_start, sequence_end), self._calling(timeout) as call:
            replies = self._inference.ModelStreamInfer(iter([request]), **call)
            try:
                for reply in replies:
                    yield self._outputs(request, messages.streamed(reply))
            finally:
                replies.cancel()

    def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """The model's `name`, `versions`, `platform`, `inputs` and `outputs`, and any `properties`."""
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with self._calling(timeout) as call:
            return messages.metadata_dict(self._inference.ModelMetadata(request, **call))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What `dinfer status --json` prints."""
        with self._calling(timeout) as call:
            return status_dict(self._control.Status(StatusRequest(), **call))

    def load(
        self,
        model: str,
        *,
        version: int | str | None = None,
        replicas: int | tuple[int, int] | str | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `dinfer load`. A version or replicas stay pinned until they are given as "default".

        Unless the client was given a `token`, this and `unload` send DINFER_CONTROL_TOKEN if that is set.
        """
        with self._controlling(timeout) as call:
            self._inference.RepositoryModelLoad(messages.load_request(model, version, replicas), **call)

    def unload(self, model: str, *, timeout: float | None = None) -> None:
        with self._controlling(timeout) as call:
            self._inference.RepositoryModelUnload(RepositoryModelUnloadRequest(model_name=model), **call)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. It belongs to the event loop of its first call."""

    _api = grpc.aio

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        sequence: int | str | None = None,
        sequence_start: bool | None = None,
        sequence_end: bool = False,
    ) -> dict[str, Array]:
        request = messages.infer_request(model, inputs, version, outputs, priority)
        with self._stepping(request, sequence, sequence_start, sequence_end), self._calling(timeout) as call:
            return self._outputs(request, await self._inference.ModelInfer(request, **call))

    async def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        sequence: int | str | None = None,
        sequence_start: bool | None = None,
        sequence_end: bool = False,
    ) -> AsyncIterator[dict[str, Array]]:
        request = messages.infer_request(model, inputs, version, outputs, priority)
        with self._stepping(request, sequence, sequence_start, sequence_end), self._calling(timeout) as call:
            replies = self._inference.ModelStreamInfer(iter([request]), **call)
            try:
                async for reply in replies:
                    yield self._outputs(request, messages.streamed(reply))
            finally:
                replies.cancel()

    async def metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        request = ModelMetadataRequest(name=model, version=messages.version_text(version))
        with self._calling(timeout) as call:
            return messages.metadata_dict(await self._inference.ModelMetadata(request, **call))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        with self._calling(timeout) as call:
            return status_dict(await self._control.Status(StatusRequest(), **call))

    async def load(
        self,
        model: str,
        *,
        version: int | str | None = None,
        replicas: int | tuple[int, int] | str | None = None,
        timeout: float | None = None,
    ) -> None:
        with self._controlling(timeout) as call:
            await self._inference.RepositoryModelLoad(messages.load_request(model, version, replicas), **call)

    async def unload(self, model: str, *, timeout: float | None = None) -> None:
        request = RepositoryModelUnloadRequest(model_name=model)
        with self._controlling(timeout) as call:
            await self._inference.RepositoryModelUnload(request, **call)

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
