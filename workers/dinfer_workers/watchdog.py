"""Notices a run that does not end. A process that is dead or frozen is noticed by its peers instead."""

import asyncio
import logging
import os
import time

from dinfer.runtime.host import PartitionHost
from dinfer.runtime.messages import Event

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.25
# A run has stalled when it has lasted this long, and this many times as long as the slowest of late.
_STALL_SECONDS, _STALL_FACTOR = 2.0, 5


async def watch(host: PartitionHost, hang_seconds: float) -> None:
    stalled = False
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        since = host.running_since
        lasted = 0.0 if since is None else time.monotonic() - since
        if lasted > hang_seconds:
            logger.error(
                "A run on %s has passed --hang-timeout (%g s), so this worker ends.", host.name, hang_seconds
            )
            os._exit(1)
        if stalled != (lasted > max(_STALL_SECONDS, _STALL_FACTOR * host.slowest_run)):
            stalled = not stalled
            host.announce(Event.AVOID_ME if stalled else Event.RESUMED)
