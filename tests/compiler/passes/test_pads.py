import numpy as np
import pytest

from tests.compiler.passes.cases import SAME, conv, int32, int64, onnx_case, op, ops_after, pool, tflite_case
from tests.support.models import floats

AROUND = (0, 0, 1, 1, 0, 0, 1, 1)
AVERAGE, MAX = "AveragePool<kernel_shape = [3, 3]", "MaxPool<kernel_shape = [3, 3]"
OWN = "pads = [1, 0, 1, 1]"


@pytest.mark.parametrize(
    ("pads", "value", "layer", "folds"),
    [
        (AROUND, 0, "Conv(p, w)", True),
        ((0, 0, 0, 2, 0, 0, 1, 0), 0, f"Conv<{OWN}, strides = [2, 2]>(p, w)", True),
        (AROUND, 0, 'Conv<auto_pad = "VALID">(p, w)', True),
        (AROUND, 0, f"{AVERAGE}>(p)", True),
        (AROUND, 0, f"{AVERAGE}, {OWN}, count_include_pad = 1>(p)", True),
        (AROUND, -np.inf, f"{MAX}, {OWN}>(p)", False),
        (AROUND, 1, "Conv(p, w)", False),
        (AROUND, 0, 'Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(p, w)', False),
        (AROUND, 0, "ConvTranspose(p, w)", False),
        ((1, 0, 1, 1, 0, 0, 1, 1), 0, "Conv(p, w)", False),
        ((0, 0, -1, 1, 0, 0, 1, 1), 0, "Conv(p, w)", False),
        (AROUND, 0, f"{AVERAGE}, {OWN}>(p)", False),  # it pads already, and leaves that out of its divisor
        (AROUND, 0, f"{AVERAGE}, ceil_mode = 1, strides = [2, 2]>(p)", False),
        ((0, 0, 3, 3, 0, 0, 3, 3), -np.inf, "MaxPool<kernel_shape = [4, 3]>(p)", False),
        (AROUND, 0, f"{MAX}>(p)", False),
    ],
)
@pytest.mark.parametrize("opset", [10, 21])
def test_onnx(tmp_path, opset, pads, value, layer, folds):
    constants = {"w": floats(2, 2, 3, 3), "pads": int64(*pads), "value": np.float32(value)}
    pad = "Pad(x, pads, value)" if opset > 10 else f"Pad<pads = {list(pads)}, value = {float(value)}>(x)"
    path = onnx_case(tmp_path, "float[N, 2, 6, 6] x", f"p = {pad} y = {layer}", opset=opset, **constants)
    assert ("Pad" not in ops_after(path)) == folds


@pytest.mark.parametrize(
    ("pad", "outputs", "expected"),
    [
        ("Pad(x, pads, , axes)", "y", "Conv"),
        ("Pad(x, pads, , axes)", "y p", "Pad Conv"),
        ('Pad<mode = "edge">(x, pads, , axes)', "y", "Pad Conv"),
    ],
)
def test_onnx_axes_and_modes(tmp_path, pad, outputs, expected):
    constants = {"w": floats(2, 2, 3, 3), "pads": int64(2, 0, 1, 1), "axes": int64(-1, 2)}
    path = onnx_case(tmp_path, "float[1, 2, 6, 6] x", f"p = {pad} y = Conv(p, w)", outputs, **constants)
    assert ops_after(path) == expected


@pytest.mark.parametrize(("value", "expected"), [(7, "ConvInteger"), (0, "Pad ConvInteger")])
def test_onnx_integers_are_padded_with_their_zero_point(tmp_path, value, expected):
    constants = {"w": np.full((1, 1, 3, 3), 2, np.uint8), "zero": np.uint8(7), "value": np.uint8(value)}
    layers = "p = Pad(x, pads, value) y = ConvInteger(p, w, zero)"
    path = onnx_case(tmp_path, "uint8[1, 1, 5, 5] x", layers, "int32[] y", pads=int64(*AROUND), **constants)
    assert ops_after(path) == expected


@pytest.mark.parametrize(
    ("size", "sides", "value", "layer", "folds"),
    [
        (6, (1, 1), None, conv("y = CONV_2D p w b"), True),
        (None, (2, 2), 0, conv("y = CONV_2D p w b", dilation=2), True),
        (6, (0, 1), None, conv("y = DEPTHWISE_CONV_2D p depthwise b", stride=2), True),
        (7, (1, 1), None, conv("y = CONV_2D p w b", stride=2), True),
        (6, (1, 1), -np.inf, pool("y = MAX_POOL_2D p"), False),
        (6, (1, 1), None, conv("y = CONV_2D p w b", stride=2), False),  # SAME would add 0 and 1
        (None, (1, 1), None, conv("y = CONV_2D p w b", stride=2), False),
        (6, (1, 2), None, conv("y = CONV_2D p w b"), False),
        (6, (1, 1), None, conv("y = CONV_2D p w b", padding=SAME), False),
        (6, (1, 1), 2, conv("y = CONV_2D p w b"), False),
        (6, (1, 1), None, pool("y = MAX_POOL_2D p"), False),
        (6, (1, 1), None, pool("y = AVERAGE_POOL_2D p"), False),
        (6, (1, 1), None, pool("y = AVERAGE_POOL_2D p", padding=SAME), False),
    ],
)
def test_tflite(tmp_path, size, sides, value, layer, folds):
    constants = {"w": floats(2, 3, 3, 2), "depthwise": floats(1, 3, 3, 2), "b": floats(2)}
    constants |= {"pads": int32((0, 0), sides, sides, (0, 0)), "value": np.float32(value or 0)}
    layers = [op("p = PAD x pads" if value is None else "p = PADV2 x pads value"), layer]
    path = tflite_case(tmp_path, {"x": (1, size, size, 2)}, layers, **constants)
    assert ("PAD" not in ops_after(path, free_sizes=(5, 6))) == folds


@pytest.mark.parametrize(
    ("zero_point", "layer", "folds"),
    [
        (5, conv("y = CONV_2D p w b"), True),
        (-128, pool("y = MAX_POOL_2D p"), True),
        (5, pool("y = MAX_POOL_2D p"), False),
    ],
)
def test_tflite_integers_are_padded_with_their_zero_point(tmp_path, zero_point, layer, folds):
    types = dict.fromkeys("xpy", ("int8", 0.5, zero_point))
    types |= {"w": ("int8", 2**-7, 0), "b": ("int32", 2**-8, 0)}
    constants = {"w": (floats(2, 3, 3, 2) * 20).astype(np.int8), "b": int32(100, -50)}
    constants["pads"] = int32((0, 0), (1, 1), (1, 1), (0, 0))
    path = tflite_case(tmp_path, {"x": (1, 6, 6, 2)}, [op("p = PAD x pads"), layer], types=types, **constants)
    assert ("PAD" not in ops_after(path)) == folds
