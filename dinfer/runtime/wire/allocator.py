"""Keeps the memory of one request for the next."""

import contextlib
import ctypes

# From glibc's malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """By default glibc gives large buffers back at once, and each request then faults its pages in anew."""
    with contextlib.suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        for setting, size in (
            (_MMAP_THRESHOLD, 32 << 20),
            (_TRIM_THRESHOLD, 128 << 20),
            (_TOP_PAD, 16 << 20),
        ):
            mallopt(setting, size)
