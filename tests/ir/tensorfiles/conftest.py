import numpy as np
import pytest

from dinfer.ir.graph import TensorInfo
from dinfer.ir.tensorfiles import ReadOptions, read_tensor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tensors")


@pytest.fixture(scope="module")
def read(folder):
    """Reads text or bytes as the input `x`."""

    def read(content, shape, dtype="float32", name="in.txt", quantization=None, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        info = TensorInfo("x", np.dtype(dtype), shape, quantization)
        return read_tensor(folder / name, info, ReadOptions(**options))

    return read
