import zlib

import numpy as np
import pytest

from dinfer_workers.backends.reference import ReferenceBackend
from tests.support.draw import Draw


@pytest.fixture
def backend():
    return ReferenceBackend()


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each case gets numbers of its own, the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=[False, True], ids=["any scale", "powers of two"])
def draw(request, rng, dtype):
    return Draw(rng, dtype, request.param)
