"""Unloads the plans of servers that were killed, which would otherwise fill a standalone worker."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Collection

from dinfer import timers
from dinfer.runtime.host import PartitionHost

logger = logging.getLogger(__name__)

_MISSED_RENEWALS = 10
_REMEMBERED = 4096


class Orphans:
    """Coordinators and gateways keep naming the plans that they use. One that nobody names is an orphan."""

    def __init__(self, host: PartitionHost) -> None:
        self._host = host
        self._missed: Counter[str] = Counter()  # counted, not timed, since this process may have been paused
        self._unloaded: deque[str] = deque(maxlen=_REMEMBERED)

    def renew(self, plan_ids: Collection[str]) -> list[str]:
        """Gives those for which it is too late."""
        for plan_id in plan_ids:
            del self._missed[plan_id]
        return list(set(self._unloaded).intersection(plan_ids) - self._loaded())

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(timers.RENEWAL.seconds)
            self._missed = Counter({plan_id: self._missed[plan_id] + 1 for plan_id in self._loaded()})
            for plan_id, missed in self._missed.items():
                if missed > _MISSED_RENEWALS:
                    logger.warning("Unloading the plan %s, whose server is gone.", plan_id)
                    self._host.unload(plan_id)
                    self._unloaded.append(plan_id)

    def _loaded(self) -> set[str]:
        return {partition.spec.key.plan_id for partition in self._host.partitions}
