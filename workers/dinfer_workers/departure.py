"""The WorkloadService's calls about a planned stop."""

import asyncio
import contextlib
from typing import Any

from dinfer.runtime.notice import Notice
from dinfer.runtime.wire.generated import workload_pb2 as pb


class Departure:
    def __init__(self) -> None:
        self._reason, self._is_due, self._is_dismissed = "", asyncio.Event(), asyncio.Event()

    async def hand_over(self, notice: Notice) -> None:
        """A coordinator usually stops the worker meanwhile, once a successor has its requests."""
        self._reason = notice.reason
        self._is_due.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_dismissed.wait(), notice.handover_seconds)

    async def await_notice(self, _request: pb.DescribeRequest, _context: Any) -> pb.StopNotice:
        await self._is_due.wait()
        return pb.StopNotice(reason=self._reason)

    async def dismiss(self, _request: pb.DescribeRequest, _context: Any) -> pb.StopNotice:
        self._is_dismissed.set()
        return pb.StopNotice(reason=self._reason)
