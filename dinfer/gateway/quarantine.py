"""Finds the requests and models that crash their engines, and keeps them from the workers."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from dinfer.errors import InputError, ModelError
from dinfer.runtime.driver import Job
from dinfer.runtime.wiring import Wiring
from dinfer.wire.arrays import to_buffer

logger = logging.getLogger(__name__)

WATCH_SECONDS = 60.0
BAR_SECONDS, LONGEST_BAR_SECONDS = 60.0, 3600.0
# Inputs are barred when one request has been running at two crashes, or several have at three.
JOB_STRIKES, INPUT_STRIKES = 2, 3
# With no known good input to try, a model is barred once this many have been.
MODEL_STRIKES = 3

# Workers lost this close together may have one cause, such as their node.
_SAME_CRASH_SECONDS = 0.5
_MOST_SUSPECTS_KEPT = 1024
_LARGEST_GOOD_INPUT_BYTES = 4 << 20


@dataclass(slots=True)
class _Suspect:
    strikes: int = 0
    latest: float = -float("inf")
    bar_seconds: float = BAR_SECONDS / 2
    barred_until: float = 0.0


@dataclass(slots=True)
class _Record:
    """Of one plan, so that a bad version takes no other with it."""

    suspects: dict[bytes, _Suspect] = field(default_factory=dict)
    inputs_barred: int = 0
    barred_until: float = 0.0
    good: Job | None = None


class Quarantine:
    """For a while after a worker is lost, workers say what they are running. Only that is ever blamed.

    A success clears the count, so a request that was merely running when its worker was killed goes free.
    """

    def __init__(self, run_probe: Callable[[Job], None]) -> None:
        """`run_probe` starts a request that once succeeded, to tell a broken model from bad inputs."""
        self._run_probe = run_probe
        self._watch_until = 0.0
        self._records: defaultdict[str, _Record] = defaultdict(_Record)

    @property
    def watching(self) -> bool:
        return time.monotonic() < self._watch_until

    def worker_lost(self, running: Sequence[Job]) -> None:
        now = time.monotonic()
        self._watch_until = now + WATCH_SECONDS
        for job in running:
            suspects = self._records[job.model.plan_id].suspects
            suspect = suspects.setdefault(_fingerprint(job), _Suspect())
            if now - suspect.latest > _SAME_CRASH_SECONDS:
                suspect.strikes, suspect.latest = suspect.strikes + 1, now
            guilty = len(job.crashed_attempts) >= JOB_STRIKES or suspect.strikes >= INPUT_STRIKES
            if guilty and now >= suspect.barred_until:
                self._bar(job, suspect, now)
            if len(suspects) > _MOST_SUSPECTS_KEPT:
                del suspects[next(iter(suspects))]

    def succeeded(self, job: Job, size: int) -> None:
        record = self._records[job.model.plan_id]
        record.inputs_barred = 0
        if size <= _LARGEST_GOOD_INPUT_BYTES:
            record.good = job
        if record.suspects:
            record.suspects.pop(_fingerprint(job), None)

    def keep_only(self, plan_ids: Container[str]) -> None:
        for plan_id in [plan_id for plan_id in self._records if plan_id not in plan_ids]:
            del self._records[plan_id]

    def reason_for(self, model: Wiring) -> str:
        if time.monotonic() < self._records[model.plan_id].barred_until:
            return (
                f"{model.name!r} is quarantined for {BAR_SECONDS:.0f} s: workers crash whenever they run it."
            )
        return ""

    def check(self, job: Job) -> None:
        if reason := self.reason_for(job.model):
            raise ModelError(reason)
        if suspects := self._records[job.model.plan_id].suspects:
            now = time.monotonic()
            if all(now - suspect.latest > 2 * suspect.bar_seconds for suspect in suspects.values()):
                suspects.clear()  # so that inputs need not be hashed any more
            elif now < suspects.get(_fingerprint(job), _Suspect()).barred_until:
                raise InputError("This request is quarantined: workers crashed or hung when they ran it.")

    def _bar(self, job: Job, suspect: _Suspect, now: float) -> None:
        record = self._records[job.model.plan_id]
        suspect.bar_seconds = min(2 * suspect.bar_seconds, LONGEST_BAR_SECONDS)
        suspect.barred_until = now + suspect.bar_seconds
        record.inputs_barred += 1
        good = record.good
        if _fingerprint(job) == _fingerprint(good) if good else record.inputs_barred >= MODEL_STRIKES:
            record.barred_until, record.inputs_barred = now + BAR_SECONDS, 0
            logger.warning("%s", self.reason_for(job.model))
        elif good:
            self._run_probe(Job(good.model, good.inputs, good.outputs))


def _fingerprint(job: Job) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(job.inputs.items()):
        digest.update(repr((name, array.shape)).encode())
        digest.update(to_buffer(array))
    return digest.digest()
