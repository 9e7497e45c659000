"""What the figures were taken on."""

import re
from importlib.metadata import version
from pathlib import Path

from contenders.environments import SHARED_PACKAGES
from dinfer.machine import available_cores, available_memory


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else "an unnamed processor"
    packages = ", ".join(f"{name} {version(name)}" for name in SHARED_PACKAGES)
    return f"{available_cores()} cores of {processor}, {available_memory() / 2**30:.0f} GiB. {packages}."
