import itertools

import numpy as np
import onnx
import pytest

from dinfer.ir.dialects.files import read_model
from tests.support.engines import assert_close
from tests.workers.backends.reference.onnx.models import judge, single

# On AVX2 onnxruntime's sums saturate unless the int8 factor is a constant, so the judge is given it as one.
BYTE_PRODUCTS = {"MatMulInteger", "QLinearConv", "QLinearMatMul"} | {
    f"com.microsoft:{op}" for op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
}


@pytest.fixture
def save(tmp_path):
    """Each model gets a file of its own, since an earlier one may still be mapped."""
    paths = (tmp_path / f"{number}.onnx" for number in itertools.count())

    def save(model):
        onnx.save(model, path := next(paths))
        return path

    return save


@pytest.fixture
def run(backend, save):
    """The reference backend's outputs, as a list."""

    def run(model, feeds):
        graph = read_model(save(model))
        assert backend.support(graph) == {}
        return list(backend.compile(graph).run(feeds).values())

    return run


@pytest.fixture
def check(run, save):
    def check(model, **inputs):
        assert_close(run(model, inputs), judge(save(model), inputs), share_of_peak=1e-5)

    return check


@pytest.fixture
def check_op(run, save):
    """One operator against onnxruntime. Integers may be `steps` apart, where it rounds otherwise."""

    def check_op(op, operands, *arguments, steps=0, **options):
        model, feeds = single(op, operands, *arguments, **options)
        judged, its_feeds = model, feeds
        if op in BYTE_PRODUCTS:
            judged, its_feeds = single(op, operands, *arguments, **{**options, "variables": 1})
        try:
            for got, want in zip(run(model, feeds), judge(save(judged), its_feeds), strict=True):
                if steps:
                    assert (got.dtype, got.shape) == (want.dtype, want.shape)
                    assert abs(got.astype(int) - want).max() <= steps
                else:
                    assert_close([got], [want], share_of_peak=2e-3 if want.dtype == np.float16 else 1e-5)
        except Exception as error:
            error.add_note(f"{op} {[np.shape(operand) for operand in operands]} {arguments} {options}")
            raise

    return check_op


@pytest.fixture
def refusal(backend, save):
    return lambda *arguments, **options: backend.support(read_model(save(single(*arguments, **options)[0])))[
        "layer"
    ]


@pytest.fixture
def floats(rng):
    return lambda *shape: np.asarray(rng.normal(0, 1, shape), np.float32)


@pytest.fixture
def integers(rng):
    """Over the type's whole range."""
    return lambda dtype, *shape: np.asarray(
        rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype
    )


@pytest.fixture
def scales(rng):
    return lambda typical, *shape: np.asarray(typical * rng.uniform(0.5, 2, shape), np.float32)
