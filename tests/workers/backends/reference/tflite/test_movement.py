"""Kernels that only move elements, against LiteRT."""

import itertools

import numpy as np
import pytest

from tests.support.single_op import SingleOp, Tensor, constant, random, result


@pytest.fixture(params=["float32", "int8", "uint8", "int32", "int64"])
def data(request, rng):
    scale = 0.1 if "8" in request.param else None
    return lambda *shape: random(rng, shape, request.param, scale, 5)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_shape(backend, data, dtype):
    for shape in [(3,), (2, 0, 4)]:
        code = {"int32": 2, "int64": 4}[dtype]
        SingleOp("SHAPE", [data(*shape)], result(dtype), "ShapeOptions", out_type=code).check(backend)


def test_reshape(backend, data):
    for old, new in [((2, 3, 4), (4, -1)), ((1, 1), ()), ((), (1, 1)), ((0, 3), (3, 0))]:
        source = data(*old)
        SingleOp("RESHAPE", [source, constant(new)], source.alike()).check(backend)
        SingleOp("RESHAPE", [source, constant(new).as_constant(False)], source.alike()).check(backend)
    for old, new in [((2, 3, 4), (-1, 2)), ((1,), (0,))]:
        SingleOp("RESHAPE", [data(*old)], data().alike(), "ReshapeOptions", new_shape=new).check(backend)


def test_squeeze(backend, data):
    for axes in [(), (0,), (-2,), (2, 0, -2)]:
        SingleOp("SQUEEZE", [data(1, 3, 1, 2)], data().alike(), "SqueezeOptions", squeeze_dims=axes).check(
            backend
        )


def test_transpose(backend, data):
    for order in [(0,), (1, 0), (2, 0, 1), (0, -1, 1, 2), (4, 2, 0, 3, 1)]:
        source = data(*range(2, 2 + len(order)))
        SingleOp("TRANSPOSE", [source, constant(order)], source.alike()).check(backend)


def test_depth_to_space(backend, data):
    for block in [1, 2, 3]:
        source = data(2, 3, 4, 36)
        SingleOp("DEPTH_TO_SPACE", [source], source.alike(), "DepthToSpaceOptions", block_size=block).check(
            backend
        )


def test_concatenation(backend, data):
    for axis, shapes in [(0, [(2,)]), (-1, [(2, 3), (2, 0), (2, 1)]), (1, [(2, 1, 3, 2), (2, 4, 3, 2)])]:
        parts = [data(*shape) for shape in shapes]
        SingleOp("CONCATENATION", parts, data().alike(), "ConcatenationOptions", axis=axis).check(backend)


@pytest.mark.parametrize("scales", [(0.25, 0.125, 0.5), (0.13, 0.21, 0.047)])
def test_concatenation_rescales_uint8(backend, rng, scales):
    parts = [random(rng, (3, 300), "uint8", scale, 100 + place) for place, scale in enumerate(scales)]
    SingleOp("CONCATENATION", parts, parts[0].alike(), "ConcatenationOptions", axis=1).check(backend)


def test_pack(backend, data):
    for shape, axis, count in [((), 0, 4), ((2, 3), 1, 2), ((2, 3), -1, 3), ((2, 3, 4), 0, 1)]:
        parts = [data(*shape) for _ in range(count)]
        SingleOp("PACK", parts, data().alike(), "PackOptions", axis=axis, values_count=count).check(backend)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_pad(backend, data, rng, index_type):
    for rank in range(1, 6):
        operands = [data(*rng.integers(1, 4, rank)), constant(rng.integers(0, 3, (rank, 2)), index_type)]
        SingleOp("PAD", operands, data().alike()).check(backend)
        SingleOp("PADV2", [*operands, data(1)], data().alike()).check(backend)


def test_split(backend, data):
    for axis, count in [(0, 1), (0, 2), (1, 3), (-1, 4)]:
        results = [data().alike()] * count
        SingleOp("SPLIT", [constant(axis), data(2, 6, 4)], results, "SplitOptions", num_splits=count).check(
            backend
        )


def sliced(source, begin, end, strides, **options):
    operands = [source, constant(begin), constant(end), constant(strides)]
    return SingleOp("STRIDED_SLICE", operands, source.alike(), "StridedSliceOptions", **options)


def test_strided_slice_with_random_ranges(backend, data, rng):
    for rank, _ in itertools.product(range(1, 6), range(12)):
        begin, end = rng.integers(-7, 8, (2, rank))
        masks = {name: int(rng.integers(1 << rank)) for name in ("begin_mask", "end_mask")}
        sliced(data(*rng.integers(3, 6, rank)), begin, end, rng.choice([-2, -1, 1, 3], rank), **masks).check(
            backend
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shrink_axis_mask": 0b101},
        {"shrink_axis_mask": 0b010, "begin_mask": 0b010},
        {"ellipsis_mask": 0b010},
        {"new_axis_mask": 0b010},
        {"new_axis_mask": 0b100, "ellipsis_mask": 0b001, "shrink_axis_mask": 0b010},
    ],
    ids=str,
)
def test_strided_slice_options(backend, data, options):
    sliced(data(4, 5, 6, 7), [1, 2, 1], [3, 3, 4], [1, 1, 1], **options).check(backend)


def test_strided_slice_with_offsets(backend, data):
    """No masks and a range for every axis: otherwise LiteRT writes outside its result."""
    for begin, end, strides in [([-2, 2, 0], [2, 1, 5], [1, 1, 2]), ([-3, 0, 4], [2, 5, -3], [1, 2, -1])]:
        sliced(data(4, 5, 6), begin, end, strides, offset=True).check(backend)


def test_strided_slice_to_a_scalar_from_the_end(backend, data):
    sliced(data(4), [-1], [0], [1], shrink_axis_mask=1).check(backend)


def test_booleans_move_too(backend, rng):
    flags = random(rng, (2, 3), np.bool_)
    SingleOp("TRANSPOSE", [flags, constant([1, 0])], flags.alike()).check(backend)
    SingleOp("CONCATENATION", [flags, flags], flags.alike(), "ConcatenationOptions", axis=0).check(backend)


def test_rank(backend, data):
    for shape in [(), (3,), (2, 1, 4)]:
        SingleOp("RANK", [data(*shape)], result("int32")).check(backend)


def test_expand_dims(backend, data):
    for shape, axis in [((), 0), ((2, 3), [1]), ((2, 3), -1), ((2, 3, 4), -4)]:
        SingleOp("EXPAND_DIMS", [data(*shape), constant(axis)], data().alike()).check(backend)


def test_reverse(backend, data):
    for axes in [[0], [2], [-1], [1, 2]]:
        SingleOp("REVERSE_V2", [data(2, 3, 4), constant(axes)], data().alike()).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16", "int32", "int64"])
def test_reverse_sequence(backend, rng, dtype):
    source = random(rng, (3, 4, 2, 5), dtype)
    for (batch, steps), index_type in zip([(0, 1), (3, 0), (1, 3)], ["int32", "int64", "int32"], strict=True):
        lengths = constant(
            rng.integers(0, source.value.shape[steps] + 1, source.value.shape[batch]), index_type
        )
        options = {"batch_dim": batch, "seq_dim": steps}
        SingleOp(
            "REVERSE_SEQUENCE", [source, lengths], source.alike(), "ReverseSequenceOptions", **options
        ).check(backend)


def test_space_to_depth(backend, data):
    for block in [1, 2, 3]:
        SingleOp(
            "SPACE_TO_DEPTH", [data(2, 6, 12, 5)], data().alike(), "SpaceToDepthOptions", block_size=block
        ).check(backend)


def test_space_to_batch(backend, data):
    for shape, blocks, pads in [
        ((2, 4, 6, 3), [2, 3], [[0, 0], [0, 0]]),
        ((1, 5, 2, 2), [3, 2], [[1, 0], [2, 2]]),
        ((2, 7, 3), [4], [[3, 2]]),
    ]:
        SingleOp("SPACE_TO_BATCH_ND", [data(*shape), constant(blocks), constant(pads)], data().alike()).check(
            backend
        )


def test_batch_to_space(backend, data):
    for shape, blocks, crops in [
        ((12, 2, 3, 3), [2, 3], [[0, 0], [0, 0]]),
        ((6, 2, 3, 2), [3, 2], [[1, 0], [2, 1]]),
        ((8, 3, 3), [4], [[3, 2]]),
    ]:
        SingleOp(
            "BATCH_TO_SPACE_ND", [data(*shape), constant(blocks), constant(crops)], data().alike()
        ).check(backend)


@pytest.mark.parametrize("mode", [0, 1])
def test_mirror_pad(backend, data, rng, mode):
    for rank, index_type in zip(range(1, 5), ["int32", "int64"] * 2, strict=True):
        pads = constant(rng.integers(0, 3 + mode, (rank, 2)), index_type)
        SingleOp(
            "MIRROR_PAD",
            [data(*rng.integers(3, 5, rank)), pads],
            data().alike(),
            "MirrorPadOptions",
            mode=mode,
        ).check(backend)


def test_dilate(backend, data):
    for shape, dilations in [((4,), [3]), ((2, 3, 2), [2, 1, 3])]:
        SingleOp("DILATE", [data(*shape), constant(dilations), data()], data().alike()).check(backend)


def test_tile(backend, data):
    for shape, multiples in [((3,), constant([2])), ((2, 1, 3), constant([2, 3, 1], "int64"))]:
        SingleOp("TILE", [data(*shape), multiples], data().alike()).check(backend)


def test_broadcast_to(backend, data):
    for shape, target in [
        ((), constant([2, 3])),
        ((3, 1), constant([2, 3, 4], "int64")),
        ((2,), constant([2])),
    ]:
        SingleOp("BROADCAST_TO", [data(*shape), target], data().alike()).with_details(version=2).check(
            backend
        )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_broadcast_args(backend, dtype):
    for shapes in [([3, 1, 2], [4, 1]), ([], [5]), ([1], [0, 3])]:
        SingleOp("BROADCAST_ARGS", [constant(shape, dtype) for shape in shapes], result(dtype)).check(backend)


def test_split_by_sizes(backend, data):
    for axis, sizes in [(1, [1, 2, 3]), (-1, [1, -1]), (0, [2]), (1, [-1, 0, 2])]:
        operands = [data(2, 6, 4), constant(sizes), constant(axis)]
        SingleOp(
            "SPLIT_V", operands, [data().alike()] * len(sizes), "SplitVOptions", num_splits=len(sizes)
        ).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16", "int32", "bool"])
def test_unpack(backend, rng, dtype):
    for shape, axis in [((3,), 0), ((2, 3, 4), 1), ((2, 3, 1), -1)]:
        source, count = random(rng, shape, dtype, 0.5), shape[axis]
        SingleOp("UNPACK", [source], [source.alike()] * count, "UnpackOptions", num=count, axis=axis).check(
            backend
        )


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_slice(backend, data, rng, index_type):
    for rank in range(1, 6):
        bounds = [
            constant(values, index_type)
            for values in (rng.integers(0, 3, rank), rng.choice([-1, 1, 2], rank))
        ]
        SingleOp("SLICE", [data(*[4] * rank), *bounds], data().alike()).check(backend)


def test_int16_moves_too(backend, rng):
    source = random(rng, (2, 4, 2, 3), "int16", 0.01)
    SingleOp("PAD", [source, constant([[0, 1]] * 4)], source.alike()).check(backend)
    SingleOp("SLICE", [source, constant([1, 1, 0, 0]), constant([1, 2, -1, 2])], source.alike()).check(
        backend
    )
    SingleOp("CONCATENATION", [source] * 2, source.alike(), "ConcatenationOptions", axis=2).check(backend)
    SingleOp("SPACE_TO_BATCH_ND", [source, constant([2, 2]), constant([[1, 1]] * 2)], source.alike()).check(
        backend
    )


def test_strings_move_too(backend):
    words = Tensor(np.array([b"one", b"", b"three"], object))
    SingleOp("TILE", [words, constant([2])], words.alike()).check(backend)
    SingleOp("SLICE", [words, constant([1]), constant([2])], words.alike()).check(backend)
    SingleOp("GATHER", [words, constant([2, 0])], words.alike(), "GatherOptions").check(backend)
    sliced(words, [2], [3], [1], shrink_axis_mask=1).check(backend)


def test_int32_is_padded_with_zero_whatever_its_zero_point(backend, rng):
    source = random(rng, (3,), "int32", 0.1, 3)
    SingleOp("PAD", [source, constant([[1, 2]])], source.alike()).check(backend)
