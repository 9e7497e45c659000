"""A process's gRPC links to its peers: it dials, accepts, and notices when one is lost."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc

from dinfer.errors import Error, UnavailableError
from dinfer.runtime.grpc_link import Dialled, GrpcLink
from dinfer.runtime.inbox import Inbox, Receiver
from dinfer.runtime.messages import Link
from dinfer.transport.handles import HandleStore
from dinfer.transport.mailbox import Mailbox
from dinfer.transport.shared_memory import remove_abandoned
from dinfer.wire import rpc
from dinfer.wire.generated.workload_pb2 import Frame
from dinfer.wire.loop import Tasks
from dinfer.wire.tls import Tls

DIAL_SECONDS = 10.0
_REDIAL_SECONDS = 0.5
_EXPIRY_PERIOD_SECONDS = 5.0


class Mesh:
    """It is made and used on one event loop. Its `links` are safe from any thread."""

    def __init__(self, token: str, tls: Tls | None = None) -> None:
        self._tls = tls
        self.store = HandleStore()
        self.id = self.store.owner
        self.links: dict[str, Link] = {}
        self._mailbox = Mailbox(self.id)
        self._metadata = rpc.bearer(token)
        self._channels: dict[str, Dialled] = {}
        self._dialling: dict[str, asyncio.Lock] = {}
        self._keepers: dict[str, Tasks] = {}
        self._tasks = Tasks()

    def start(self, receiver: Receiver, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when a link is made or lost."""
        self.links[self.id] = receiver
        self._inbox = Inbox(self.store, receiver, self.links)
        asyncio.get_running_loop().add_reader(self._mailbox.socket, self._read_mail)
        self._on_change = on_change
        self._tasks.spawn(self._expire_leases())

    async def call(
        self, address: str, method: str, request: Any = None, seconds: float = DIAL_SECONDS
    ) -> Any:
        dialled = self._dialled(address)
        try:
            with rpc.calling(address):
                return await getattr(dialled.stub, method)(request, metadata=self._metadata, timeout=seconds)
        except asyncio.CancelledError:  # which is also how gRPC ends the calls of a channel that is closed
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"The worker at {address} has been removed.") from None

    async def dial(self, address: str) -> None:
        """Links to the worker at `address` if there is no link yet, and again whenever that breaks."""
        async with self._dialling.setdefault(address, asyncio.Lock()):
            if (await self.call(address, "Describe")).id in self.links:
                return
            keeper = self._keepers.setdefault(address, Tasks())
            await keeper.cancel()
            peer, call = await self._open(address)
            keeper.spawn(self._stay_linked(address, peer, self._add(peer, call, self._dialled(address))))

    async def forget(self, address: str) -> None:
        self._dialling.pop(address, None)
        if keeper := self._keepers.pop(address, None):
            await keeper.cancel()
        if dialled := self._channels.pop(address, None):
            await dialled.channel.close()

    async def accept(self, context: Any) -> None:
        """Serves a stream that a peer opened."""
        hello = await context.read()
        if hello is grpc.aio.EOF or not hello.peer_id or hello.peer_id == self.id:
            return
        link = self._add(hello.peer_id, context, None)  # before the peer hears of it, and may use it
        link.write(Frame(peer_id=self.id).SerializeToString())
        await self._serve(hello.peer_id, link)

    async def close(self) -> None:
        await self._tasks.cancel()
        for address in list(self._channels):
            await self.forget(address)
        asyncio.get_running_loop().remove_reader(self._mailbox.socket)
        self._mailbox.socket.close()
        self.store.close()

    def _read_mail(self) -> bool:
        for message in Frame.FromString(data := self._mailbox.take()).messages:
            self._inbox.deliver(message)
        return bool(data)

    def _dialled(self, address: str) -> Dialled:
        if address not in self._channels:
            channel = rpc.worker_channel(address, self._tls, grpc.aio)
            stub = rpc.Stub(channel, rpc.WORKLOAD_SERVICE, raw=["Fetch"])
            self._channels[address] = Dialled(channel, stub, self._metadata)
        return self._channels[address]

    async def _open(self, address: str) -> tuple[str, Any]:
        call = self._dialled(address).stub.Execute(metadata=self._metadata)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                await call.write(Frame(peer_id=self.id).SerializeToString())
                hello = await call.read()
        except (grpc.RpcError, TimeoutError, asyncio.InvalidStateError):
            hello = grpc.aio.EOF
        if hello is grpc.aio.EOF:
            call.cancel()
            raise UnavailableError(f"The worker at {address} did not accept a link.")
        return hello.peer_id, call

    def _add(self, peer: str, stream: Any, dialled: Dialled | None) -> GrpcLink:
        if peer in self.links:  # the peer gave the old one up before this end noticed
            self._inbox.receiver.peer_lost(peer)
        link = self.links[peer] = GrpcLink(peer, stream, dialled, self.store, self._inbox)
        self._on_change()
        return link

    async def _serve(self, peer: str, link: GrpcLink) -> None:
        try:
            with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError):  # the latter as its server stops
                await link.run()
        finally:
            while self._read_mail():  # its last words may say what killed it
                pass
            if self.links.get(peer) is link:
                del self.links[peer]
                self._inbox.receiver.peer_lost(peer)
                self.store.expire(peer)
                self._on_change()

    async def _stay_linked(self, address: str, peer: str, link: GrpcLink) -> None:
        """Ends when another incarnation answers at the address: that one has none of our partitions."""
        while True:
            await self._serve(peer, link)
            found, call = await self._reopen(address)
            if found != peer:
                call.cancel()
                return
            link = self._add(peer, call, self._dialled(address))

    async def _reopen(self, address: str) -> tuple[str, Any]:
        while True:
            await asyncio.sleep(_REDIAL_SECONDS)
            with contextlib.suppress(Error):
                return await self._open(address)

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_PERIOD_SECONDS)
            self.store.expire()
            remove_abandoned()
