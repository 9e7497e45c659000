"""Every built-in backend passes the layer tests."""

from dinfer.testing import LayerTests


class TestReference(LayerTests):
    backend = "reference"


class TestOnnxRuntime(LayerTests):
    backend = "onnxruntime"


class TestLiteRt(LayerTests):
    backend = "litert"


class TestMock(LayerTests):
    backend = "mock"
