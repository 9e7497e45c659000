"""A worker's place in a deployment. A worker that is lost is replaced, and loaded again."""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from dinfer.errors import Error, UnavailableError, brief
from dinfer.runtime.wiring import PartitionSpec
from dinfer.serving.coordinator.placement.assignment import Tenancy, memory_held
from dinfer.serving.coordinator.placement.resources import Order
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.worker_client import WorkerClient

logger = logging.getLogger(__name__)

REPLACEMENT_SECONDS = 60.0
_CRASHES_WHILE_LOADING = 2
_LONGEST_PAUSE_SECONDS = 2.0
_LINK_SECONDS = 1.0
_RELOAD_SECONDS, _LONGEST_RELOAD_SECONDS = 2.0, 300.0


@dataclass(frozen=True)
class Share:
    """The partitions of one plan that one worker has."""

    specs: tuple[PartitionSpec, ...]
    threads: int
    tenancy: Tenancy

    @property
    def plan_id(self) -> str:
        return self.specs[0].key.plan_id

    @property
    def model(self) -> str:
        return self.specs[0].key.model

    def load_on(self, worker: WorkerClient, hand_back: bool = False) -> None:
        for spec in self.specs:
            worker.load(spec, self.threads, hand_back)


class Seat:
    def __init__(
        self,
        order: Order,
        worker: WorkerClient,
        node: str,
        pool: WorkerPool,
        on_change: Callable[[], None],
        find_home: Callable[["Seat"], str],
    ) -> None:
        """`find_home` gives the node for its worker's successor."""
        self.order, self.worker, self.node = order, worker, node
        self.shares: dict[str, Share] = {}
        """By plan id, as are the next two."""
        self.claims: dict[str, Tenancy] = {}
        """Of the plans that are about to use it."""
        self.unloadable: dict[str, str] = {}
        """Why the present worker does without each of these."""
        self.replacements = 0
        self.empty_since: float | None = None
        """None until it has had a share, and while it has one."""
        self._neighbours: set[Seat] = set()
        self._pool, self._on_change, self._find_home = pool, on_change, find_home
        self._changing = threading.Lock()  # so that a new worker misses no share
        self._closed = threading.Event()
        _in_background(self._keep)

    @property
    def tenancies(self) -> Collection[Tenancy]:
        return (self.claims | {key: share.tenancy for key, share in self.shares.copy().items()}).values()

    @property
    def memory_bytes(self) -> int:
        return memory_held(self.tenancies)

    def take(self, share: Share, hand_back: bool) -> None:
        with self._changing:
            self._load(share, hand_back)
            self.shares[share.plan_id], self.empty_since = share, None

    def promise(self, share: Share, reason: str) -> None:
        """For a worker that is away. It gets the share when it is back."""
        with self._changing:
            self.shares[share.plan_id], self.empty_since = share, None
            self.unloadable[share.plan_id] = reason
        _in_background(self._load_later, self.worker, _RELOAD_SECONDS)

    def drop(self, plan_id: str, unload: bool = True) -> None:
        with self._changing:
            self.unloadable.pop(plan_id, None)
            if self.shares.pop(plan_id, None) and not self.shares:
                self.empty_since = time.monotonic()
            with contextlib.suppress(Error):
                if unload:
                    self.worker.unload(plan_id)

    def link_with(self, other: "Seat") -> None:
        """If either is away, the link is made when it is back."""
        if other is self or other in self._neighbours:
            return
        self._neighbours.add(other)
        other._neighbours.add(self)
        try:
            _link(self.worker, other.worker)
        except UnavailableError:
            if self.worker.is_still_there() and other.worker.is_still_there():
                self._neighbours.discard(other)
                other._neighbours.discard(self)
                raise
            _in_background(self._relink, other, self.worker)

    def wait_until_up(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.worker.is_still_there():
            if time.monotonic() >= deadline or self._closed.wait(0.05):
                return False
        return True

    def close(self) -> None:
        """Its worker is not replaced after this. The watcher ends as the pool closes that."""
        self._closed.set()

    def vacate(self) -> None:
        self.close()
        for neighbour in list(self._neighbours):
            neighbour._neighbours.discard(self)
            with contextlib.suppress(Error):
                neighbour.worker.forget(self.worker.address)
        with self._changing:
            self._pool.discard(self.worker, gently=True)

    def _load(self, share: Share, hand_back: bool = False) -> None:
        try:
            share.load_on(self.worker, hand_back)
        except Error:
            with contextlib.suppress(Error):
                self.worker.unload(share.plan_id)
            raise

    def _keep(self) -> None:
        while not self._closed.is_set():
            lost = self.worker
            lost.wait_until_lost()
            if self._closed.is_set() or lost.is_still_there():
                self._closed.wait(0.1)
                continue
            logger.warning("Lost the worker for %r at %s.", lost.info.backend, lost.address)
            crashes: Counter[str] = Counter()
            reported = ""
            for attempt in itertools.count():
                if self._closed.wait(min(0.2 * attempt, _LONGEST_PAUSE_SECONDS)):
                    return
                try:
                    self._replace(crashes)
                    break
                except Exception as error:
                    if not self._closed.is_set() and reported != brief(error):
                        reported = brief(error)
                        logger.warning("Cannot replace the worker at %s yet: %s", lost.address, reported)

    def _replace(self, crashes: Counter[str]) -> None:
        lost = self.worker
        worker, node = self._pool.successor(
            lost, lambda: replace(self.order, node=self._find_home(self)), self._closed
        )
        if worker is not lost:
            with self._changing:
                try:
                    self.unloadable = self._reload(worker, crashes)
                except BaseException:
                    self._pool.discard(worker)
                    raise
                self.worker, self.node = worker, node
                self.replacements += 1
            self._pool.discard(lost)
            if self.unloadable:
                crashed = max(crashes.values(), default=0) >= _CRASHES_WHILE_LOADING
                _in_background(
                    self._load_later, worker, _LONGEST_RELOAD_SECONDS if crashed else _RELOAD_SECONDS
                )
        # A neighbour that is itself in trouble must not hold this worker back.
        patience = time.monotonic() + _LINK_SECONDS
        for thread in [_in_background(self._relink, neighbour, lost) for neighbour in list(self._neighbours)]:
            thread.join(max(patience - time.monotonic(), 0))
        self._on_change()
        if not self._closed.is_set():
            logger.warning("The worker for %r at %s has taken over.", worker.info.backend, worker.address)

    def _reload(self, worker: WorkerClient, crashes: Counter[str]) -> dict[str, str]:
        """A model that cannot be loaded is left out, so that the others go on."""
        if self._closed.is_set():
            raise UnavailableError("The worker is no longer needed.")
        unloadable = {}
        for plan_id, share in self.shares.items():
            try:
                if crashes[plan_id] >= _CRASHES_WHILE_LOADING:
                    unloadable[plan_id] = f"{share.model!r} is quarantined: workers crash when they load it."
                else:
                    share.load_on(worker)
            except UnavailableError:
                crashes[plan_id] += 1
                raise
            except Error as error:
                unloadable[plan_id] = str(error)
        for reason in unloadable.values():
            logger.warning("%s", reason)
        return unloadable

    def _load_later(self, worker: WorkerClient, seconds: float) -> None:
        while not self._closed.wait(seconds) and self.worker is worker and self.unloadable:
            seconds = min(2 * seconds, _LONGEST_RELOAD_SECONDS)
            with self._changing:
                for plan_id in list(self.unloadable):
                    with contextlib.suppress(Error):
                        self._load(self.shares[plan_id])
                        del self.unloadable[plan_id]
            self._on_change()

    def _relink(self, neighbour: "Seat", lost: WorkerClient) -> None:
        """Until it is done, or either is replaced: a successor makes its own links."""
        worker, other = self.worker, neighbour.worker
        while self.worker is worker and neighbour.worker is other and not neighbour._closed.is_set():
            with contextlib.suppress(Error):
                if lost.address != worker.address:
                    other.forget(lost.address)
                _link(other, worker)
                return
            if self._closed.wait(_LINK_SECONDS):
                return


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="dinfer-repair", daemon=True)
    thread.start()
    return thread


def _link(one: WorkerClient, other: WorkerClient) -> None:
    """A standalone worker is dialled, since it may have no way into the cluster."""
    dialler, dialled = (other, one) if one.standalone and not other.standalone else (one, other)
    dialler.connect(dialled)
