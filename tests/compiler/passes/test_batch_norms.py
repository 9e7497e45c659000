import numpy as np
import pytest

from tests.compiler.passes.cases import RELU, conv, onnx_case, op, ops, ops_after, plan_of, tflite_case
from tests.support.models import floats

NORM = "y = BatchNormalization<epsilon = 0.5>(c, gain, offset, mean, variance)"
CHANNELS = {name: floats(4, seed=seed) for seed, name in enumerate(("gain", "offset", "mean", "b"))}


@pytest.mark.parametrize(
    ("layers", "outputs", "folds"),
    [
        (f"c = Conv(x, w, b) {NORM}", "y", True),
        (f"c = Conv<group = 2>(x, grouped) {NORM}", "y", True),
        (f"c = Conv(x, w) {NORM}", "y c", False),
        (f"c = Conv(x, w) {NORM} z = Relu(c)", "y z", False),
        (f"c = Conv(x, w) {NORM} z = Conv<strides = [2, 2]>(x, w)", "y z", False),  # w would be there twice
        (f"c = ConvTranspose(x, w) {NORM}", "y", False),
        (f"c = Conv(x, w, given) {NORM}", "y", False),
        (f"c = Conv(x, w) {NORM.replace('mean', 'given')}", "y", False),
    ],
)
@pytest.mark.parametrize("opset", [7, 21])
def test_onnx(tmp_path, opset, layers, outputs, folds):
    constants = {"w": floats(4, 4, 3, 3), "grouped": floats(4, 2, 1, 1), "variance": abs(floats(4, seed=9))}
    inputs = "float[N, 4, 5, 5] x, float[4] given"
    path = onnx_case(tmp_path, inputs, layers, outputs, opset, **constants, **CHANNELS)
    assert ("BatchNormalization" not in ops_after(path)) == folds


def test_a_batch_norm_that_trains_stays(tmp_path):
    layers = "c = Conv(x, w) y, m, v = BatchNormalization<training_mode = 1>(c, gain, offset, mean, variance)"
    constants = {"w": floats(4, 4, 3, 3), "variance": abs(floats(4)), **CHANNELS}
    assert not plan_of(onnx_case(tmp_path, "float[2, 4, 5, 5] x", layers, **constants)).rewrites


PLAIN = conv("c = CONV_2D x w b")


@pytest.mark.parametrize(
    ("layers", "outputs", "folds"),
    [
        ([PLAIN, *ops("m = MUL c gain; y = ADD m offset")], "y", True),
        ([conv("c = DEPTHWISE_CONV_2D x depthwise b"), *ops("m = MUL gain c; y = ADD offset m")], "y", True),
        (
            [
                PLAIN,
                op("m = MUL c gain"),
                op("y = ADD m offset", "AddOptions", fused_activation_function=RELU),
            ],
            "y",
            True,
        ),
        (
            [
                PLAIN,
                op("m = MUL c gain", "MulOptions", fused_activation_function=RELU),
                op("y = ADD m offset"),
            ],
            "y",
            False,
        ),
        (
            [
                conv("c = CONV_2D x w b", fused_activation_function=RELU),
                *ops("m = MUL c gain; y = ADD m offset"),
            ],
            "y",
            False,
        ),
        ([PLAIN, *ops("m = MUL c along_width; y = ADD m offset")], "y", False),
        ([PLAIN, *ops("m = MUL c gain; y = ADD m offset")], "y m", False),
        ([PLAIN, *ops("m = MUL c gain; y = ADD m offset")], "y c", False),
    ],
)
def test_tflite(tmp_path, layers, outputs, folds):
    constants = {"w": floats(4, 3, 3, 4), "depthwise": floats(1, 3, 3, 4), "along_width": floats(4, 1)}
    path = tflite_case(tmp_path, {"x": (1, 6, 6, 4)}, layers, outputs, **constants, **CHANNELS)
    assert len(plan_of(path, exact=not folds).graph.layers) == (1 if folds else 3)


def test_packed_weights_take_no_batch_norm(tmp_path):
    layers = [op("w = DEQUANTIZE half"), PLAIN, *ops("m = MUL c gain; y = ADD m offset")]
    constants = {"half": floats(4, 3, 3, 4).astype(np.float16), **CHANNELS}
    path = tflite_case(tmp_path, {"x": (1, 6, 6, 4)}, layers, types={"half": ("float16",)}, **constants)
    assert not plan_of(path).rewrites
