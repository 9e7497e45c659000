"""Kernels that gather, scatter, fill and search, against LiteRT."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from dinfer.errors import InputError
from dinfer.ir.graph import Weight
from tests.support.engines import assert_identical
from tests.support.single_op import (
    SingleOp,
    Tensor,
    check_sequence,
    constant,
    quantization,
    random,
    result,
    run_both,
    weight,
)


@pytest.fixture(params=["float32", "int8", "uint8", "int32", "int64"])
def data(request, rng):
    return lambda *shape: random(rng, shape, request.param, 0.1 if "8" in request.param else None, 5)


def fed(value, dtype="int32"):
    return Tensor(np.asarray(value, dtype))


@pytest.mark.parametrize("index_type", ["int16", "int32", "int64"])
def test_gather(backend, data, rng, index_type):
    shape = (2, 3, 4, 5)
    for axis, batch, picked in [
        (0, 0, ()),
        (2, 0, (3, 2)),
        (-1, 0, (1,)),
        (1, 1, (2, 6)),
        (3, 1, (2,)),
        (2, -1, (2, 3, 2)),
        (3, 2, (2, 3, 2, 2)),
    ]:
        operands = [data(*shape), fed(rng.integers(shape[axis], size=picked), index_type)]
        SingleOp("GATHER", operands, data().alike(), "GatherOptions", axis=axis, batch_dims=batch).check(
            backend
        )


def test_gather_nd(backend, data, rng):
    for picked, index_type in [((3,), "int32"), ((4, 1), "int64"), ((2, 5, 2), "int16")]:
        SingleOp(
            "GATHER_ND", [data(3, 4, 5), fed(rng.integers(3, size=picked), index_type)], data().alike()
        ).check(backend)


def test_scatter_nd_adds_what_lands_in_one_place(backend, data, rng):
    for picked, updates in [((9, 1), (9, 4, 2)), ((3, 5, 2), (3, 5, 2)), ((20, 3), (20,))]:
        operands = [fed(rng.integers(2, size=picked)), data(*updates), constant([3, 4, 2])]
        SingleOp("SCATTER_ND", operands, data().alike()).check(backend)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_sparse_to_dense(backend, data, index_type):
    for indices, shape, values in [
        (2, [4], ()),
        ([0, 3], [5], (2,)),
        ([[0, 1], [2, 0]], [3, 2], (2,)),
        ([[0, 1, 1], [1, 0, 1]], [2, 2, 2], ()),
    ]:
        operands = [fed(indices, index_type), constant(shape, index_type), data(*values), data()]
        SingleOp("SPARSE_TO_DENSE", operands, data().alike(), "SparseToDenseOptions").check(backend)


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "int32", "int64"])
def test_dynamic_update_slice(backend, rng, dtype):
    whole, part = random(rng, (3, 5, 4), dtype), random(rng, (1, 3, 4), dtype)
    for starts in [fed([1, 1, 0]), fed([9, -2, 1]), fed([2, 4, 0], "int64")]:
        SingleOp("DYNAMIC_UPDATE_SLICE", [whole, part, starts], whole.alike()).check(backend)


def test_diagonals(backend, data):
    for shape in [(3,), (2, 1, 4)]:
        SingleOp("MATRIX_DIAG", [data(*shape)], data().alike()).check(backend)
    for shape, diagonal in [((3, 3), (3,)), ((2, 3, 4), (2, 3)), ((2, 4, 3), (2, 3))]:
        SingleOp("MATRIX_SET_DIAG", [data(*shape), data(*diagonal)], data().alike()).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "int16", "int32", "int64"])
def test_fill(backend, rng, dtype):
    for shape in [constant([2, 3]), fed([4], "int64"), constant([])]:
        SingleOp("FILL", [shape, random(rng, (), dtype)], result(dtype)).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_zeros_like_and_range(backend, rng, dtype):
    SingleOp("ZEROS_LIKE", [random(rng, (2, 3), dtype)], result(dtype)).check(backend)
    fractional = [(0, 1, 0.1), (0.5, -300, -0.07), (1, 1.3, 0.1)] if dtype == "float32" else []
    for bounds in [(0, 5, 1), (3, 18, 4), (7, -3, -3), (-4, 2, 2), *fractional]:
        SingleOp("RANGE", [fed(bound, dtype) for bound in bounds], result(dtype)).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "int32", "int64"])
def test_one_hot(backend, rng, dtype):
    for shape, axis, index_type in [
        ((), -1, "int32"),
        ((6,), 0, "int64"),
        ((3, 4), 1, "int32"),
        ((3, 4), -1, "int32"),
    ]:
        operands = [fed(rng.integers(-1, 7, shape), index_type), constant(5), fed(3, dtype), fed(0, dtype)]
        SingleOp("ONE_HOT", operands, result(dtype), "OneHotOptions", axis=axis).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16", "int32", "int64"])
def test_top_k_and_unique_with_many_equal_values(backend, rng, dtype):
    for shape, count, index_type in [((40,), 40, "int32"), ((3, 30), 1, "int16"), ((2, 2, 50), 17, "int32")]:
        values = fed(rng.integers(-4, 5, shape).astype(dtype), dtype)
        SingleOp(
            "TOPK_V2", [values, constant(count, index_type)], [values.alike(), result(index_type)]
        ).check(backend)
    values = fed(rng.integers(0, 12, 30), dtype)
    for index_type, code in [("int32", 2), ("int64", 4)]:
        SingleOp(
            "UNIQUE", [values], [values.alike(), result(index_type)], "UniqueOptions", idx_out_type=code
        ).check(backend)


@pytest.mark.parametrize("dtype", ["bool", "float32", "int8", "int32", "int64"])
def test_where(backend, rng, dtype):
    for shape in [(9,), (3, 4), (2, 3, 1, 4)]:
        SingleOp("WHERE", [fed(rng.integers(-1, 2, shape), dtype)], result("int64")).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_bucketize(backend, dtype):
    values = fed([[-5, 0, 0.1, 1], [2.5, 3, 2**25 - 1, 2**26]], dtype)
    SingleOp(
        "BUCKETIZE", [values], result("int32"), "BucketizeOptions", boundaries=(0, 0.1, 2.5, 2.5, 2.0**25)
    ).check(backend)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segments(backend, rng, dtype):
    for shape in [(6,), (6, 2, 3)]:
        SingleOp("SEGMENT_SUM", [random(rng, shape, dtype), fed([0, 0, 1, 2, 2, 2])], result(dtype)).check(
            backend
        )
    for name, (shape, ids) in itertools.product(
        ["SUM", "PROD", "MAX", "MIN"], [((6, 3), [3, 0, -1, 3, 1, 0]), ((2, 2, 3), [[1, 0], [4, 1]])]
    ):
        op = SingleOp(
            f"UNSORTED_SEGMENT_{name}", [random(rng, shape, dtype), fed(ids), constant(5)], result(dtype)
        )
        # An empty segment holds the type's limit, beside which no tolerance would mean anything.
        assert_identical(*run_both(backend, op.graph, [op.feeds])[0])


def test_embedding_lookup(backend, data):
    for shape in [(5, 3), (5, 2, 3)]:
        SingleOp("EMBEDDING_LOOKUP", [fed([4, 0, 4]), data(*shape).as_constant()], data().alike()).check(
            backend
        )


@pytest.mark.parametrize(
    ("dtype", "scale", "axis"), [("int8", 0.1, None), ("uint8", 0.1, None), ("int8", [1, 2, 0.3], 0)]
)
def test_embedding_lookup_dequantizes(backend, rng, dtype, scale, axis):
    table = random(rng, (3, 2, 4), dtype, scale, 0, axis).as_constant()
    SingleOp("EMBEDDING_LOOKUP", [fed([2, 0, 1, 2]), table], result()).check(backend)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_embedding_lookup_in_an_int4_table(backend, rng, in_blocks):
    table = Tensor(np.zeros((3, 64), ml_dtypes.int4), quantization([1, 2, 0.3], 0, 0), is_constant=True)
    op = SingleOp("EMBEDDING_LOOKUP", [fed([2, 0, 1, 2]), table], result())
    graph = replace(op.graph, constants={"in1": Weight.of(rng.bytes(96))})
    if in_blocks:
        scales = rng.random((3, 2)).astype(np.float16)
        fields = {"$table": "BlockwiseQuantization", "scales": 0, "zero_points": -1, "block_size": 32}
        stated = {"$table": "QuantizationParameters", "details_type": 2, "details": fields}
        details = {"quantization": stated, "scale_tensors": {"scales": "scales"}}
        info = replace(graph.tensors["in1"], quantization=None)
        tensors = {
            "in1": replace(info, details=details),
            "scales": replace(info, name="scales", dtype=scales.dtype, shape=scales.shape),
        }
        graph = replace(
            graph, tensors=graph.tensors | tensors, constants=graph.constants | {"scales": weight(scales)}
        )
    check_sequence(backend, graph, [op.feeds])


@pytest.mark.parametrize("combiner", range(3))
def test_sparse_embedding_lookup(backend, rng, combiner):
    for indices, shape in [
        ([[0, 0], [2, 0], [2, 1]], [4, 2]),
        ([[0, 1, 0], [0, 1, 1], [1, 0, 0]], [2, 2, 2]),
    ]:
        operands = [
            fed([1, 3, 0]),
            fed(indices),
            fed(shape),
            fed([1, 2, 4], "float32"),
            random(rng, (4, 3, 2)),
        ]
        SingleOp(
            "EMBEDDING_LOOKUP_SPARSE", operands, result(), "EmbeddingLookupSparseOptions", combiner=combiner
        ).check(backend)


def test_lookup_by_sorted_keys(backend, rng):
    for rows in [random(rng, (3, 2)), Tensor(np.array([b"a", b"bc", b"d"], object))]:
        operands = [fed([12, -5, 7, 0, 99]), fed([-5, 0, 12]), rows]
        SingleOp("HASHTABLE_LOOKUP", operands, [rows.alike(), result("uint8")]).check(backend)


ROWS = fed(np.ones((3, 2)), "float32")
FAULTS = [
    ("GATHER", [ROWS, fed([-1])], "index -1 is out of bounds"),
    ("GATHER", [ROWS, fed([3])], "index 3 is out of bounds"),
    ("GATHER_ND", [ROWS, fed([[0, 2]])], "index 2 is out of bounds"),
    ("GATHER_ND", [ROWS, fed([0, 0, 0])], "do not suit"),
    ("SCATTER_ND", [fed([[0], [1], [-1]]), ROWS, fed([3, 2])], "out of bounds"),
    ("SCATTER_ND", [fed([[0]]), ROWS, fed([3, 2])], "updates do not suit"),
    ("EMBEDDING_LOOKUP", [fed([-2]), ROWS], "out of bounds"),
    ("SLICE", [ROWS, fed([2, 0]), fed([2, 1])], "out of bounds"),
    ("DYNAMIC_UPDATE_SLICE", [fed([[1]], "float32"), ROWS, fed([0, 0])], "does not fit"),
    ("FILL", [fed([2**20] * 2), fed(0, "float32")], "not a shape"),
    ("TILE", [ROWS, fed([2**20] * 2)], "not a shape"),
    ("BROADCAST_TO", [ROWS, fed([3, 3])], "broadcast"),
    ("MIRROR_PAD", [ROWS, fed([[3, 0], [0, 0]])], "too few elements"),
    ("RANGE", [fed(bound, "float32") for bound in (0, 1, 0)], "do not lead"),
    ("RANGE", [fed(bound, "float32") for bound in (0, np.inf, 1)], "infinity"),
    ("SEGMENT_SUM", [ROWS, fed([1, 0, 1])], "not a sorted list"),
    ("UNSORTED_SEGMENT_SUM", [ROWS, fed([0, 1, 2]), fed(2)], "out of bounds"),
]


@pytest.mark.parametrize(("op", "operands", "message"), FAULTS)
def test_a_bad_index_or_size_is_the_requests_fault(backend, op, operands, message):
    with pytest.raises(InputError, match=message):
        SingleOp(op, operands, result()).run(backend)


def test_a_table_with_a_zero_point_is_refused(backend, rng):
    table = random(rng, (3, 2), "int8", 0.1, 4)
    assert "symmetrically" in SingleOp("EMBEDDING_LOOKUP", [fed([0]), table], result()).refusal(backend)
