"""Resize and Upsample against onnxruntime."""

import itertools

import numpy as np
import pytest

from dinfer.errors import InputError
from tests.workers.backends.reference.onnx.models import single

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
SCALES = [(2, 2), (0.5, 0.75), (1.5, 3), (1, 2.3), (0.6, 1.7)]
SIZES = [(12, 16), (3, 4), (1, 5), (9, 8), (7, 13)]


def targets():
    yield from ([None, np.float32([1, 1, *scales])] for scales in SCALES)
    yield from ([None, None, np.array([2, 3, *sizes])] for sizes in SIZES)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "options",
    [
        *({"nearest_mode": name} for name in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_resize(check_op, floats, transform, options):
    for target in targets():
        check_op(
            "Resize", [floats(2, 3, 6, 8), *target], 19, coordinate_transformation_mode=transform, **options
        )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_cropping(check_op, floats, mode):
    for region, sizes in itertools.product([(0.2, 0.1, 0.9, 0.7), (-0.2, 0.3, 0.8, 1.4)], SIZES[:3]):
        operands = [
            floats(2, 3, 6, 8),
            np.float32([0, 0, *region[:2], 1, 1, *region[2:]]),
            None,
            np.array([2, 3, *sizes]),
        ]
        check_op(
            "Resize",
            operands,
            mode=mode,
            coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=7.0,
        )


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(check_op, floats, policy):
    for sizes, axes in itertools.product(SIZES, [[2, 3], [3, 2]]):
        operands = [floats(2, 3, 6, 8), None, None, np.array(sizes)]
        check_op("Resize", operands, 18, mode="linear", axes=axes, keep_aspect_ratio_policy=policy)


def test_other_ranks_and_empty_operands(check_op, floats):
    empty = np.float32([])
    check_op(
        "Resize",
        [floats(5), empty, np.float32([2.5])],
        11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    check_op("Resize", [floats(1, 2, 3, 4, 5), empty, empty, np.array([1, 2, 5, 3, 9])], 11, mode="linear")
    check_op("Resize", [floats(1, 4, 5, 3), None, np.float32([1, 2, 1.5, 1])], mode="linear")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers(check_op, integers, dtype):
    for target in targets():
        check_op("Resize", [integers(dtype, 2, 3, 6, 8), *target])
        # onnxruntime truncates. ONNX's own implementation rounds, as dinfer does.
        check_op("Resize", [integers(dtype, 2, 3, 6, 8), *target], mode="linear", steps=1)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(check_op, floats, mode):
    for scales in SCALES:
        data, scales = floats(2, 3, 6, 8), np.float32([1, 1, *scales])
        check_op("Resize", [data, scales], 10, mode=mode)
        if scales.min() >= 1:
            check_op("Upsample", [data, scales], 9, mode=mode)
            check_op("Upsample", [data], 7, mode=mode, scales=scales.tolist())


def test_a_scale_that_is_not_positive_is_an_input_error(run, floats):
    with pytest.raises(InputError, match="scales must be positive"):
        run(*single("Resize", [floats(2, 2), None, np.float32([1, 0])], variables=3))
