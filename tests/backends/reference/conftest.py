import zlib

import numpy as np
import pytest

from dinfer_workers.backends.reference import ReferenceBackend


@pytest.fixture
def backend():
    return ReferenceBackend()


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each case gets numbers of its own, the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
