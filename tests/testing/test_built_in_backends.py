"""Every built-in backend passes the layer tests."""

import pytest

from dinfer.testing import LayerTests
from tests.support.tosa import tosa_python


class TestReference(LayerTests):
    backend = "reference"


class TestOnnxRuntime(LayerTests):
    backend = "onnxruntime"


class TestLiteRt(LayerTests):
    backend = "litert"


class TestMock(LayerTests):
    backend = "mock"


class TestTosa(LayerTests):
    backend = "tosa"

    @pytest.fixture(autouse=True)
    def environment(self):
        tosa_python()
