"""Tries again a backend's discovery, support query or compilation. The core does so for runs."""

import time
from collections.abc import Callable
from typing import TypeVar

from dinfer.backoff import Backoff
from dinfer.errors import TransientError

Answer = TypeVar("Answer")

MAX_ATTEMPTS = 6


def with_retries(call: Callable[[], Answer]) -> Answer:
    backoff = Backoff(first=0.02, longest=1.0)
    for failures in range(1, MAX_ATTEMPTS):
        try:
            return call()
        except TransientError:
            time.sleep(backoff.fail() if failures > 1 else 0)
    return call()
