import ctypes
import mmap
from pathlib import Path

import numpy as np
import pytest

from dinfer_workers import huge_pages

MIB = 1 << 20


def memory(touched):
    """16 MiB between guard pages, which keep it a mapping of its own. Every nth page is written."""
    region = mmap.mmap(-1, 16 * MIB + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    for start in (0, len(region) - mmap.PAGESIZE):
        region.madvise(mmap.MADV_DONTDUMP, start, mmap.PAGESIZE)
    array = np.frombuffer(region, np.uint8)[mmap.PAGESIZE : -mmap.PAGESIZE]
    array[:: touched * mmap.PAGESIZE] = 7
    return array


def bytes_of(array, field):
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{array.ctypes.data:x}-")[2]
    return int(entry.partition(f"\n{field}:")[2].split()[0]) << 10


@pytest.fixture(autouse=True)
def kernel_collapses_on_advice():
    enabled = huge_pages.SETTINGS / "enabled"
    if not enabled.exists() or "[madvise]" not in enabled.read_text():
        pytest.skip("huge pages are not given on advice alone here")
    array = memory(touched=1)
    if ctypes.CDLL(None).madvise(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size), 25):
        pytest.skip("this kernel does not collapse pages")


def test_full_ranges_move_and_sparse_ones_do_not_grow():
    full, sparse = memory(touched=1), memory(touched=2)
    huge_pages.collapse()
    assert bytes_of(full, "AnonHugePages") >= 14 * MIB
    assert (full[:: mmap.PAGESIZE] == 7).all()
    assert bytes_of(sparse, "Rss") == 8 * MIB


def test_a_machine_that_has_them_turned_off_gets_none(tmp_path, monkeypatch):
    (tmp_path / "enabled").write_text("always madvise [never]\n")
    (tmp_path / "hpage_pmd_size").write_text(str(2 * MIB))
    monkeypatch.setattr(huge_pages, "SETTINGS", tmp_path)
    full = memory(touched=1)
    huge_pages.collapse()
    assert bytes_of(full, "AnonHugePages") == 0
