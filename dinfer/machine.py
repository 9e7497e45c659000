"""What this machine has. In a container that can be far less than its host does."""

import contextlib
import hashlib
import math
import os
import platform
import socket
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LEAST_FREE_BYTES = 1 << 20


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def available_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def full_disk(*folders: str) -> str:
    """A sentence, if one of these or the temporary folder has no room."""
    for folder in (os.environ.get("TMPDIR") or "/tmp", *folders):  # `tempfile` would pass over a full one
        with contextlib.suppress(OSError):
            disk = os.statvfs(folder)
            has_no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES
            if has_no_room or (disk.f_files and not disk.f_favail):
                return f"The disk of {folder} on {socket.gethostname()} is full."
    return ""


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it that sets a limit.

    `controller` names a hierarchy of cgroup v1, and is empty for v2. A container may see only its own
    cgroup, as the root.
    """
    own = Path()
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    for group in (own, *own.parents):
        with contextlib.suppress(OSError):
            words = " ".join((_CGROUPS / controller / group / name).read_text() for name in names).split()
            if words and all(word.isdigit() for word in words):  # no limit is "max" or -1
                yield [int(word) for word in words]


@cache
def fingerprint() -> str:
    """It changes with the processor, the cores, and the version of any package, and so of any engine."""
    facts = [platform.machine(), platform.python_version(), str(available_cores())]
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        facts += [line for line in first if line.startswith(("model name", "flags", "Features", "CPU part"))]
    facts += sorted({path.name for folder in sys.path if folder for path in Path(folder).glob("*.dist-info")})
    return hashlib.sha256("\n".join(facts).encode(errors="replace")).hexdigest()[:32]
