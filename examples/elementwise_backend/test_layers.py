from dinfer.testing import LayerTests


class TestElementwise(LayerTests):
    backend = "elementwise"
