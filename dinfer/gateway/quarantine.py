"""Finds the requests and models that crash their engines, and keeps them from the workers."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from dinfer.errors import InputError, ModelError
from dinfer.runtime.driver import Job
from dinfer.wire.arrays import to_buffer

logger = logging.getLogger(__name__)

WATCH_SECONDS = 60.0
MODEL_SECONDS, REQUEST_SECONDS = 60.0, 3600.0
MODEL_STRIKES, REQUEST_STRIKES = 4, 2
# Workers lost this close together may have one cause, such as their node, and count as one crash.
_SAME_CRASH_SECONDS = 0.5
_MOST_REQUESTS_KEPT = 1024


@dataclass(slots=True)
class _Strikes:
    count: int = 0
    latest: float = -float("inf")

    def add(self) -> None:
        if time.monotonic() - self.latest > _SAME_CRASH_SECONDS:
            self.count, self.latest = self.count + 1, time.monotonic()

    def bars(self, strikes: int, seconds: float) -> bool:
        return self.count >= strikes and time.monotonic() - self.latest < seconds


class Quarantine:
    """For a while after a worker is lost, workers say what they are running. Only that is ever blamed.

    A success clears the count, so a request that was merely running when its worker was killed goes free.
    """

    def __init__(self) -> None:
        self._watch_until = 0.0
        self._models: dict[str, _Strikes] = {}
        self._requests: dict[str, dict[bytes, _Strikes]] = {}

    @property
    def watching(self) -> bool:
        return time.monotonic() < self._watch_until

    def worker_lost(self, running: Sequence[Job]) -> None:
        self._watch_until = time.monotonic() + WATCH_SECONDS
        for job in running:
            name = job.model.name
            self._models.setdefault(name, _Strikes()).add()
            requests = self._requests.setdefault(name, {})
            requests.setdefault(_fingerprint(job), _Strikes()).add()
            if len(requests) > _MOST_REQUESTS_KEPT:
                del requests[next(iter(requests))]
            if reason := self.reason_for(name):
                logger.warning("%s", reason)

    def succeeded(self, job: Job) -> None:
        self._models.pop(job.model.name, None)
        if requests := self._requests.get(job.model.name):
            requests.pop(_fingerprint(job), None)

    def reason_for(self, model: str) -> str:
        if model in self._models and self._models[model].bars(MODEL_STRIKES, MODEL_SECONDS):
            return (
                f"{model!r} is quarantined for {MODEL_SECONDS:.0f} s: its workers crash whenever they run it."
            )
        return ""

    def check(self, job: Job) -> None:
        if reason := self.reason_for(job.model.name):
            raise ModelError(reason)
        if requests := self._requests.get(job.model.name):
            if all(time.monotonic() - strikes.latest > REQUEST_SECONDS for strikes in requests.values()):
                requests.clear()  # so that inputs need not be hashed any more
            elif requests.get(_fingerprint(job), _Strikes()).bars(REQUEST_STRIKES, REQUEST_SECONDS):
                raise InputError(
                    "This request is quarantined: workers crashed or hung each time that they ran it."
                )


def _fingerprint(job: Job) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(job.inputs.items()):
        digest.update(repr((name, array.shape)).encode())
        digest.update(to_buffer(array))
    return digest.digest()
