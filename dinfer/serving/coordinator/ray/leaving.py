"""Tells an actor of a planned stop. Each looks for itself, so this needs no coordinator."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import ray
from ray._private.state import state

from dinfer.runtime.notice import Notice, Notices, notice_of
from dinfer.runtime.wire.address import is_loopback

_PERIOD_SECONDS = 1.0
_MARGIN_SECONDS = 2.0  # before a drain's deadline, when the node is killed


def leave_on_notice(leave: Callable[[Notice], None]) -> None:
    """For an actor's constructor. The process ends when `leave` has returned.

    Ray's own handler would end it at once on SIGTERM, and Ray tells an actor nothing of its node's drain.
    """

    def leave_and_end(notice: Notice) -> None:
        try:
            leave(notice)
        finally:
            os._exit(0)

    notices, node = Notices(leave_and_end), ray.get_runtime_context().get_node_id()
    if not is_loopback(ray.util.get_node_ip_address()):  # or there is no other node to go to
        threading.Thread(target=_watch, args=(node, notices), name="dinfer-drain", daemon=True).start()


def _watch(node: str, notices: Notices) -> None:
    while True:
        time.sleep(_PERIOD_SECONDS)
        with contextlib.suppress(Exception):  # Ray's head is away
            if (deadline_ms := state.get_draining_nodes().get(node)) is not None:
                seconds = deadline_ms / 1000 - time.time() - _MARGIN_SECONDS if deadline_ms else None
                return notices.give(notice_of("its node is draining", seconds)._replace(node_stays=False))
