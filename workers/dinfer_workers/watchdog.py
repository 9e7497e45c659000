"""Ends a worker whose engine hangs, which is the only way to stop one."""

import asyncio
import faulthandler
import logging
import math
import os
import time
from typing import NoReturn

from dinfer.runtime.host import PartitionHost

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5
_STDERR = 2
# A stalled run that nobody wants any more may keep others waiting for this long.
_ABANDONED_SECONDS = 5.0


async def watch(host: PartitionHost, hang_seconds: float) -> None:
    try:
        while True:
            # For an engine that hangs with the GIL, and so stops this loop: the timer needs none.
            faulthandler.dump_traceback_later(min(hang_seconds, 1e6) + 2, file=_STDERR, exit=True)
            await asyncio.sleep(_PERIOD_SECONDS)
            host.core.beat()
            longest, abandoned = host.core.blockage() or (0, None)
            compiling = time.monotonic() - (host.compiling_since or math.inf)
            if max(longest, compiling) > hang_seconds:
                _end(host, f"a run or a compilation has passed --hang-timeout ({hang_seconds:g} s)")
            if abandoned and abandoned[0] > max(_ABANDONED_SECONDS, 2 * abandoned[1]):
                _end(host, "a run that nobody wants has stalled, and others are waiting")
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end(host: PartitionHost, reason: str) -> NoReturn:
    logger.error("This worker for %s ends: %s.", host.name, reason)
    os._exit(1)
