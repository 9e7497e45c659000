"""Every built-in backend passes the layer tests."""

import os
import zlib

import pytest

from dinfer.testing import LayerTests
from tests.support.cuda import needs_cuda
from tests.support.tosa import tosa_python


class TestReference(LayerTests):
    backend = "reference"


class TestOnnxRuntime(LayerTests):
    backend = "onnxruntime"


@needs_cuda
class TestCuda(LayerTests):
    backend = "cuda"


class TestLiteRt(LayerTests):
    backend = "litert"


class TestOpenVino(LayerTests):
    """All the cases take over a minute, so they run only with DINFER_ALL_LAYERS=1."""

    backend = "openvino"

    @pytest.fixture(autouse=True)
    def some_cases(self, request):
        name = request.node.name
        once_wrong = "int8" in name and ("average_pool2d" in name or "reduce_max" in name)
        if zlib.crc32(name.encode()) % 8 and not once_wrong and not os.environ.get("DINFER_ALL_LAYERS"):
            pytest.skip("openvino: one case in eight runs, unless DINFER_ALL_LAYERS=1")


class TestMock(LayerTests):
    backend = "mock"


class TestTosa(LayerTests):
    backend = "tosa"

    @pytest.fixture(autouse=True)
    def environment(self):
        tosa_python()
