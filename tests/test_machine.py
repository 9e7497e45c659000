"""The limits of cgroups, in folders that are made up."""

import os

import pytest

from dinfer import machine
from tests.support.repositories import put

CORES, MEMORY, MIB = 64, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 2**20
V1, V2 = "5:cpuset:/other\n4:memory:/pod/own\n3:cpu,cpuacct:/pod/own\n0::/\n", "0::/pod/own\n"


def v1(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100_000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def v2(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


CASES = {
    "no cgroups": (None, {}, CORES, MEMORY),
    "v1 container": (V1, v1(".", 150_000, 512 * MIB), 2, 512 * MIB),
    "v2 container": ("0::/\n", v2(".", 150_000, 512 * MIB), 2, 512 * MIB),
    "v1 unlimited": (V1, v1(".", -1, 2**63 - 4096), CORES, MEMORY),
    "v2 unlimited": (V2, v2(".", "max", "max"), CORES, MEMORY),
    "v1 nested": (V1, v1("pod", 300_000, 9 * MIB) | v1("pod/own", -1, MIB) | v1("other", 1, 1), 3, MIB),
    "v2 nested": (V2, v2("pod", 300_000, 9 * MIB) | v2("pod/own", "max", MIB) | v2("other", 1, 1), 3, MIB),
    "part of a core": (V1, v1(".", 10_000, MIB), 1, MIB),
    "more than the host has": (V1, v1(".", 100 * 100_000, 2 * MEMORY), CORES, MEMORY),
}


@pytest.mark.parametrize(("membership", "files", "cores", "memory"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, files, cores, memory):
    put(tmp_path, {name: f"{value}\n" for name, value in files.items()})
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORES))
    assert (machine.available_cores(), machine.available_memory()) == (cores, memory)
