import numpy as np

import dinfer
from tests.support.models import floats, onnx_file


def test_bernoulli_at_any_rank(tmp_path):
    text = """(float one, float[n] p) => (float y, bool[n] z) {
        y = Bernoulli(one) z = Bernoulli<dtype = 9, seed = 1.0>(p) }"""
    with dinfer.load(onnx_file(tmp_path, text), backends="reference") as model:
        certain, drawn = model.run({"one": 1, "p": np.full(10_000, 0.25, np.float32)}).values()
    assert (certain.shape, certain, drawn.dtype) == ((), 1, bool)
    assert 0.23 < drawn.mean() < 0.27


def test_col2im_of_an_empty_batch(tmp_path):
    text = "(float[n, 4, 4] x) => (float[n, 1, 3, 3] y) { y = Col2Im(x, image, block) }"
    path = onnx_file(tmp_path, text, image=np.int64([3, 3]), block=np.int64([2, 2]))
    with dinfer.load(path, backends="reference") as model:
        assert model.run({"x": floats(0, 4, 4)})["y"].shape == (0, 1, 3, 3)
        assert model.run({"x": np.ones((1, 4, 4), np.float32)})["y"].ravel().tolist() == [
            1,
            2,
            1,
            2,
            4,
            2,
            1,
            2,
            1,
        ]
