"""What this machine has. In a container that can be far less than its host does."""

import contextlib
import hashlib
import math
import os
import platform
import sys
from functools import cache
from pathlib import Path


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such controller, or the quota is "max"
        return cores


def available_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


@cache
def fingerprint() -> str:
    """It changes with the processor, the cores, and the version of any package, and so of any engine."""
    facts = [platform.machine(), platform.python_version(), str(available_cores())]
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        facts += [line for line in first if line.startswith(("model name", "flags", "Features", "CPU part"))]
    facts += sorted({path.name for folder in sys.path if folder for path in Path(folder).glob("*.dist-info")})
    return hashlib.sha256("\n".join(facts).encode(errors="replace")).hexdigest()[:32]
