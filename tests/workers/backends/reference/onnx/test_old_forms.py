"""Early opsets: against onnxruntime where it has them, and otherwise against the specification."""

import numpy as np
import pytest

from tests.support.engines import assert_close
from tests.workers.backends.reference.onnx.models import single

X = np.arange(-11, 13, dtype=np.float32).reshape(2, 3, 4)
ROW = np.float32([1, 2, 3])
HINT = {"consumed_inputs": [0]}


@pytest.mark.parametrize(
    ("op", "opset", "operands", "options", "expected"),
    [
        ("Add", 6, [X, ROW], {"broadcast": 1, "axis": 1}, X + ROW[:, None]),
        ("Mul", 1, [X, X[:, :, 0]], {"broadcast": 1, "axis": 0, **HINT}, X * X[:, :, :1]),
        ("Sub", 6, [X, X[0, 0]], {"broadcast": 1}, X - X[0, 0]),
        ("Pow", 1, [X, ROW], {"broadcast": 1, "axis": 1}, X ** ROW[:, None]),
        ("Less", 1, [X, ROW], {"broadcast": 1, "axis": 1}, np.less(X, ROW[:, None])),
        ("PRelu", 6, [X[..., :3], ROW], {}, np.where(X > 0, X, X * ROW[:, None])[..., :3]),
        ("Relu", 1, [X], HINT, X.clip(0)),
        ("Sum", 1, [X, X], HINT, 2 * X),
        ("Selu", 1, [abs(X)], {}, abs(X) * 1.0507),
        ("Clip", 1, [X], {"min": -1.0, **HINT}, X.clip(-1)),
        ("Gemm", 1, [X[0], X[1], ROW], {"transB": 1, "broadcast": 1}, X[0] @ X[1].T + ROW),
        ("Concat", 1, [X, X], {}, np.concatenate([X, X], 1)),
        ("Dropout", 6, [X], {"is_test": 1}, X),
        ("Reshape", 1, [X], {"shape": [0, -1]}, X.reshape(2, 12)),
        ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2, 1))),
        ("Cast", 1, [X], {"to": "INT32"}, X.astype(np.int32)),
        ("Split", 1, [X], {"axis": 1, "split": [3]}, X),
        ("Pad", 1, [ROW], {"paddings": [1, 0], "value": 5.0}, np.float32([5, 1, 2, 3])),
        ("Upsample", 1, [X[None]], {"height_scale": 1.0, "width_scale": 2.0}, X[None].repeat(2, 3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_the_specification(run, op, opset, operands, options, expected):
    assert_close(run(*single(op, operands, opset, **options)), [expected], share_of_peak=1e-6)


@pytest.mark.parametrize(
    ("op", "opset", "operands", "options"),
    [
        ("Scatter", 9, [X[0], np.array([[1], [-1], [0]]), ROW[:, None]], {"axis": 1}),
        ("Slice", 9, [X], {"starts": [1, -3], "ends": [99, -1], "axes": [0, 2]}),
        ("Pad", 7, [X], {"pads": [0, 1, 2, 0, 2, -1], "mode": "reflect"}),
        ("Clip", 7, [X], {"max": 2.0}),
        ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
        ("TopK", 10, [X, np.array([2])], {"outputs": 2}),
        ("Split", 11, [X], {"split": [1, 3], "axis": -1, "outputs": 2}),
        ("Squeeze", 11, [X[:1, :, :1]], {"axes": [-1, 0]}),
        ("Squeeze", 9, [X[:1, :, :1]], {}),
        ("Unsqueeze", 11, [X], {"axes": [4, 0]}),
        ("Unsqueeze", 11, [X], {"axes": [-1, -3]}),
        ("Unsqueeze", 9, [X], {"axes": [3, 1]}),
        ("ReduceSum", 11, [X], {"axes": [0, -1], "keepdims": 0}),
        ("Flatten", 8, [X], {"axis": 0}),
        ("BatchNormalization", 7, [X, X[0], X[1], X[0], abs(X[1])], {"spatial": 0}),
        ("RoiAlign", 10, [X[None], np.float32([[0, 0.5, 2, 2]]), np.array([0])], {"output_width": 2}),
        ("GridSample", 16, [X[None], X.reshape(1, 3, 4, 2) / 9], {}),
        ("DFT", 17, [X[..., None]], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_onnxruntime(check_op, op, opset, operands, options):
    check_op(op, operands, opset, **options)
