"""Turns the messages that reach a process into the runtime's, running the MemCopy of each tensor."""

import contextlib
import logging
from typing import Protocol

from dinfer.errors import Error, brief
from dinfer.runtime.encoding import decode_message, handles_of, id_of
from dinfer.runtime.messages import Failure, Link, Links, RequestId
from dinfer.transport.handles import HandleStore
from dinfer.transport.memcopy import MemCopyWorkload
from dinfer.wire.generated import workload_pb2 as pb

logger = logging.getLogger(__name__)


class Receiver(Link, Protocol):
    """The host or driver at this end of a process's links."""

    def wants(self, request: RequestId) -> bool: ...

    def peer_lost(self, peer: str) -> None: ...


class Inbox:
    def __init__(self, store: HandleStore, receiver: Receiver, links: Links) -> None:
        self.receiver = receiver
        self._links = links
        self._memcopy = MemCopyWorkload(store)

    def deliver(self, message: pb.Message) -> None:
        try:
            self.receiver.send(decode_message(message, self._memcopy))
        except Error as error:
            self.abandon(message, error)
        except Exception as error:  # whatever it is, the caller must not be left waiting
            logger.exception("A message could not be delivered")
            self.abandon(message, Error(f"A message could not be delivered: {brief(repr(error))}"))

    def abandon(self, message: pb.Message, error: Error) -> None:
        """Fails the message's request."""
        self.discard(message)
        request = id_of(message)
        if driver := self._links.get(request.driver):
            driver.send(Failure(request, error))

    def discard(self, message: pb.Message) -> None:
        """Ends the message's leases: an array that nobody keeps releases its handle."""
        for name, handle in handles_of(message).items():
            with contextlib.suppress(Exception):
                self._memcopy.run(name, handle)
