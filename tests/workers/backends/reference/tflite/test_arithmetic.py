"""Binary arithmetic, reductions, pooling and resizing, against LiteRT."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.support.draw import ACTIVATIONS, NUMBERS, QUANTIZED, TYPE_CODES
from tests.support.single_op import SingleOp, Tensor, constant, quantization, random, result

WIDE = ["int32", "int64"]
SHAPE_PAIRS = [
    ((), ()),
    ((300,), ()),
    ((40, 1), (1, 50)),
    ((2, 9, 8, 7), (2, 9, 8, 7)),
    ((7,), (2, 9, 8, 7)),
    ((2, 1, 3, 1, 5), (4, 1, 6, 5)),
    ((0, 3), (1, 3)),
]


def cases(**types):
    return pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in types for dtype in types[op]])


def without_zeros(data, margin=0):
    """Nor values within `margin` of zero, nor stored zeros, which LiteRT takes for real ones."""
    zero = data.quantization.zero_points[0] if data.quantization else 0
    values = np.where((abs(data.value - float(zero)) <= margin) | (data.value == 0), zero + 65, data.value)
    return replace(data, value=values.astype(data.value.dtype))


@cases(
    ADD=[*NUMBERS, *WIDE, "float16"],
    SUB=[*NUMBERS, *WIDE],
    MUL=[*NUMBERS, *WIDE, "float16"],
    DIV=[*NUMBERS, "int32"],
)
def test_arithmetic_with_an_activation(backend, draw, op):
    for shapes, activation in itertools.product(SHAPE_PAIRS, ACTIVATIONS):
        left, right = map(draw.data, shapes)
        # LiteRT shifts by more than 31 bits, and gives junk, where a quantized quotient is next to nothing.
        margin = 8 if draw.dtype == "int16" else 40 if draw.dtype in QUANTIZED else 0
        operands = [without_zeros(left, margin), without_zeros(right)] if op == "DIV" else [left, right]
        options = {"fused_activation_function": activation, "pot_scale_int16": False}
        SingleOp(op, operands, draw.result(), f"{op.title()}Options", **options).check(backend)


def test_a_quantized_quotient_that_is_next_to_nothing(backend):
    left, right = (Tensor(np.int8(values), quantization(0.03)) for values in ([0, 1, -1], [100, -120, 127]))
    op = SingleOp("DIV", [left, right], result("int8", 0.05, 20))
    assert backend.compile(op.graph).run(op.feeds)["out0"].tolist() == [20, 20, 20]


@pytest.mark.parametrize("op", ["ADD", "SUB"])
def test_int16_with_scales_that_are_powers_of_two(backend, rng, op):
    for bits, activation in itertools.product([(0, 0), (1, 0), (0, 3)], ACTIVATIONS):
        operands = [random(rng, 500, "int16", 2.0 ** (-12 - extra)) for extra in bits]
        options = {"fused_activation_function": activation, "pot_scale_int16": True}
        SingleOp(op, operands, result("int16", 2**-12), f"{op.title()}Options", **options).check(backend)


@cases(ADD=["int16"], MUL=["int16", "uint32", "complex64"])
def test_arithmetic_on_rarer_types(backend, rng, op, dtype):
    for shapes in SHAPE_PAIRS:
        values = [np.asarray(rng.integers(0, 100, shape)) for shape in shapes]
        values = [value * (1 - 2j) + 3 if dtype == "complex64" else value for value in values]
        operands = [Tensor(np.asarray(value, dtype)) for value in values]
        SingleOp(op, operands, result(dtype), f"{op.title()}Options").check(backend)


@cases(
    MAXIMUM=[*NUMBERS, *WIDE, "float16"],
    MINIMUM=[*NUMBERS, *WIDE, "float16"],
    SQUARED_DIFFERENCE=["float32", "int8", "int32"],
)
def test_arithmetic_without_an_activation(backend, draw, op):
    for shapes in SHAPE_PAIRS[:5]:
        SingleOp(op, [*map(draw.data, shapes)], draw.result(0.2)).check(backend)


@cases(FLOOR_DIV=["float32", "int8", "int16", "int32"], FLOOR_MOD=["float32", "int8", "int16", *WIDE])
def test_floor_division(backend, rng, op, dtype):
    for left, right in SHAPE_PAIRS[:5]:
        operands = [random(rng, left, dtype), without_zeros(random(rng, right, dtype))]
        SingleOp(op, operands, result(dtype)).check(backend)


def test_pow(backend, rng):
    for left, right in SHAPE_PAIRS[:5]:
        SingleOp(
            "POW", [Tensor(np.asarray(abs(random(rng, left).value))), random(rng, right)], result()
        ).check(backend)
        integers = [
            constant(rng.integers(-9, 9, left)),
            constant(rng.integers(0, 9, right)).as_constant(False),
        ]
        SingleOp("POW", integers, result("int32")).check(backend)


@cases(ATAN2=["float32", "float16", "float64"], ADD_N=["float32", "int32"])
def test_operands_of_one_shape(backend, rng, op, dtype):
    for shape, count in itertools.product([(), (3, 4, 5)], [2, 5] if op == "ADD_N" else [2]):
        SingleOp(op, [random(rng, shape, dtype) for _ in range(count)], result(dtype)).check(backend)


@cases(AVERAGE_POOL_2D=NUMBERS, MAX_POOL_2D=NUMBERS, L2_POOL_2D=["float32"])
def test_pooling(backend, draw, op):
    for _ in range(20):
        data = draw.image(draw.size(1, 4))
        options = draw.sliding() | {"filter_height": draw.size(1, 7), "filter_width": draw.size(1, 7)}
        SingleOp(op, [data], data.alike(), "Pool2DOptions", **options).check(backend)


REDUCTIONS = [
    ((2, 7, 7, 60), [1, 2]),
    ((2, 2, 4, 90), [2, 1]),
    ((200, 2), -1),
    ((30, 5, 6), [1, -2]),
    ((3, 4, 5), [0, 1, 2]),
    ((3, 40), []),
    ((2, 3, 2, 3, 9), [0, 3]),
    ((), [0]),
]


def check_reduction(backend, op, data, axes, output):
    for keep in [False, True]:
        operands = [data, constant(axes).as_constant(keep)]
        SingleOp(op, operands, output, "ReducerOptions", keep_dims=keep).check(backend)


@cases(MEAN=NUMBERS + WIDE, SUM=NUMBERS + WIDE)
def test_sums(backend, draw, op):
    for shape, axes in REDUCTIONS:
        data = draw.data(shape)
        for output in [data.alike(), draw.result(0.02 if op == "MEAN" else 0.1)]:
            check_reduction(backend, op, data, axes, output)


@cases(
    REDUCE_MAX=[*NUMBERS, *WIDE, "bool"],
    REDUCE_MIN=[*NUMBERS, *WIDE, "bool"],
    REDUCE_ANY=["bool"],
    REDUCE_ALL=["bool"],
)
def test_extremes(backend, draw, op):
    for shape, axes in [*REDUCTIONS, ((3, 0), [1])]:
        data = draw.data(shape)
        check_reduction(backend, op, data, axes, data.alike())


def test_any_byte_but_zero_is_true(backend):
    data = Tensor(np.uint8([[11, 111], [2, 0], [0, 0]]).view(bool))
    for name, expected in [("REDUCE_ALL", [1, 0, 0]), ("REDUCE_ANY", [1, 1, 0])]:
        op = SingleOp(name, [data, constant(1)], result("bool"))
        assert backend.compile(op.graph).run(op.feeds)["out0"].view(np.uint8).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", *WIDE])
def test_product(backend, draw):
    for shape, axes in [((200, 2), -1), ((2, 30, 2), [2, 0]), ((3, 50), [0]), ((40, 1), [1])]:
        data = draw.data(shape, 0.01)
        data = replace(data, value=data.value // 50) if draw.dtype in WIDE else data
        check_reduction(backend, "REDUCE_PROD", data, axes, draw.result(0.01))


@pytest.mark.parametrize("dtype", ["float32", *QUANTIZED, "int32", "bool"])
@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN"])
def test_index_of_extreme(backend, rng, op, dtype):
    for (shape, axis), index in itertools.product([((900,), 0), ((4, 300), -1), ((3, 40, 5), [1])], WIDE):
        operands, table = [random(rng, shape, dtype, 0.1), constant(axis, index)], op.title().replace("_", "")
        SingleOp(op, operands, result(index), f"{table}Options", output_type=TYPE_CODES[index]).check(backend)


@pytest.mark.parametrize("dtype", ["float32", *WIDE])
def test_cumsum(backend, rng, dtype):
    for axis, exclusive, reverse in itertools.product([0, 1, -1], *[[False, True]] * 2):
        operands = [random(rng, (4, 1, 9), dtype), constant(axis)]
        options = {"exclusive": exclusive, "reverse": reverse}
        SingleOp("CUMSUM", operands, result(dtype), "CumsumOptions", **options).check(backend)


@cases(RESIZE_BILINEAR=NUMBERS, RESIZE_NEAREST_NEIGHBOR=[*NUMBERS, "int32"])
def test_resize(backend, rng, op, dtype):
    alignments = [(False, False), (True, False), (False, True), (True, True)][: 3 if "BI" in op else 4]
    sizes = itertools.product([(1, 1), (5, 8), (12, 3)], [(1, 1), (10, 16), (7, 2), (5, 31)])
    for (corners, centers), (old, new) in itertools.product(alignments, sizes):
        image, options = (
            random(rng, (2, *old, 3), dtype, 0.1),
            {"align_corners": corners, "half_pixel_centers": centers},
        )
        operands, table = [image, constant(new).as_constant(new[0] > 5)], op.title().replace("_", "")
        SingleOp(op, operands, image.alike(), f"{table}Options", **options).check(backend)
