"""Each actor of a named deployment keeps a record of how it was started, which the next coordinator reads."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dinfer.errors import Error, UnavailableError
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.shipping import own_digest
from dinfer.serving.gateway.settings import GatewaySettings

_ANSWER_SECONDS = 10.0


class Record(NamedTuple):
    settings: WorkerSettings | GatewaySettings
    token: str
    """The workers'."""
    place: Any
    """A worker's spec, or a gateway's node."""

    def packed(self) -> tuple[str, bytes]:
        """Only the same dinfer will unpack it."""
        return own_digest(), pickle.dumps(self)


class Found(NamedTuple):
    actor: Any
    record: Record
    state: Any


class Mismatch(UnavailableError):
    """Says what the actors were started with."""


def read_records(members: Sequence[Any]) -> Iterator[Found]:
    """Actors that never started, or do not answer, are ended once all the others have been read."""
    if not all(hasattr(actor, "snapshot") for actor in members):
        raise Mismatch("another version of dinfer")
    useless = []
    for actor, call in [(actor, actors.submit(actor, "snapshot")) for actor in members]:
        try:
            answer = actors.result(call, "an actor", _ANSWER_SECONDS)
        except Error:
            actors.check_head()  # without which a healthy one cannot be found
            answer = None
        if answer is None:
            useless.append(actor)
            continue
        (digest, record), state = answer
        if digest != own_digest():
            raise Mismatch("another version of dinfer")
        yield Found(actor, pickle.loads(record), pickle.loads(state))
    for actor in useless:
        actors.kill(actor)
