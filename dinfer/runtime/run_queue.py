"""The runs that wait for their turn on one host, and the threads that take them."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

# A gateway's own limits come first. These protect a worker that several share.
MAX_QUEUED_RUNS = 8192
MAX_QUEUED_BYTES = 8 << 30

_Entry = tuple[Callable[[], None], int]


class RunQueue:
    """Priority 1 goes first and 0 last. Within a level, runs go in the order in which they came."""

    def __init__(self, threads: int) -> None:
        self._threads, self._started = threads, 0
        self._lock = threading.Lock()
        self._ranked: list[tuple[int, int, _Entry]] = []
        self._unranked: deque[_Entry] = deque()
        self._arrivals = itertools.count()
        self._bytes = 0
        self._calls: SimpleQueue[bool] = SimpleQueue()  # True for each run, and False to end a thread

    def __len__(self) -> int:
        return len(self._ranked) + len(self._unranked)

    def put(self, run: Callable[[], None], size: int, priority: int) -> bool:
        """False if the queue is full."""
        with self._lock:
            waiting = self._calls.qsize()
            if waiting and (waiting >= MAX_QUEUED_RUNS or self._bytes + size > MAX_QUEUED_BYTES):
                return False
            self._bytes += size
            if priority:
                heapq.heappush(self._ranked, (priority, next(self._arrivals), (run, size)))
            else:
                self._unranked.append((run, size))
            self._calls.put(True)
            while self._started < self._threads:
                threading.Thread(target=self._serve, name="dinfer-run", daemon=True).start()
                self._started += 1
        return True

    def close(self) -> None:
        """Runs that are under way or queued still end."""
        with self._lock:
            for _ in range(self._started):
                self._calls.put(False)
            self._started = 0

    def _serve(self) -> None:
        while self._calls.get():
            with self._lock:
                run, size = heapq.heappop(self._ranked)[2] if self._ranked else self._unranked.popleft()
                self._bytes -= size
            run()
            del run  # or its inputs would keep their shared memory leased until the next one
