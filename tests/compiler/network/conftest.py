import numpy as np
import onnx
import pytest

from tests.support.engines import own_engine


@pytest.fixture(params=["onnx", "tflite"])
def dialect(request):
    return request.param


@pytest.fixture
def judge(tmp_path):
    """Saves a network, and gives what the format's own engine makes of the file."""

    def run(net, inputs):
        net.save(path := tmp_path / f"saved.{net.dialect}")
        if net.dialect == "onnx":
            onnx.checker.check_model(path, full_check=True)
        return list(map(np.asarray, own_engine(path, inputs)))  # LiteRT gives a scalar for rank 0

    return run
