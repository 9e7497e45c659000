"""Tries again a backend's discovery, support query or compilation. The core does so for runs."""

import time
from collections.abc import Callable
from typing import TypeVar

from dinfer.errors import TransientError

Answer = TypeVar("Answer")

MAX_ATTEMPTS = 6


def with_retries(call: Callable[[], Answer]) -> Answer:
    for failures in range(1, MAX_ATTEMPTS):
        try:
            return call()
        except TransientError:
            time.sleep(0.005 * 2.0**failures if failures > 1 else 0)
    return call()
