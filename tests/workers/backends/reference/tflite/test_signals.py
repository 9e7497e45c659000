"""The Fourier transform and random numbers, against LiteRT."""

import numpy as np
import pytest

from tests.support.engines import assert_close
from tests.support.single_op import (
    SingleOp,
    Tensor,
    check_sequence,
    constant,
    random,
    result,
    run_both,
)


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((4, 8), [4, 8]), ((3, 1, 400), [1, 512]), ((2, 2, 5, 9), [4, 4]), ((3, 3), [8, 2])],
)
def test_real_fft_crops_or_pads(backend, rng, shape, lengths):
    op = SingleOp("RFFT2D", [random(rng, shape), constant(lengths)], result("complex64"))
    (([actual], [expected]),) = run_both(backend, op.graph, [op.feeds])
    assert actual.dtype == expected.dtype
    assert_close([actual.real, actual.imag], [expected.real, expected.imag], share_of_peak=1e-6)


@pytest.mark.parametrize("op", ["REAL", "IMAG", "COMPLEX_ABS"])
@pytest.mark.parametrize(("whole", "part"), [("complex64", "float32"), ("complex128", "float64")])
def test_parts_of_complex_numbers(backend, rng, op, whole, part):
    SingleOp(op, [Tensor(random(rng, (3, 8), part).value.view(whole))], result(part)).check(backend)


SEEDS = [{"seed": 7, "seed2": 0}, {"seed": -3, "seed2": 2**40 + 5}, {"seed": 2**31 + 1, "seed2": -9}]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("op", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
def test_seeded_numbers_are_literts_run_after_run(backend, op, seeds):
    drawing = SingleOp(op, [constant([3, 6])], result(), "RandomOptions", **seeds)
    check_sequence(backend, drawing.graph, [{}] * 3)


@pytest.mark.parametrize(("seeds", "dtype"), [*zip(SEEDS, ["int32", "int64", "int64"], strict=True)])
def test_seeded_multinomial(backend, rng, seeds, dtype):
    logits = random(rng, (3, 6))
    logits.value[0, 2], logits.value[1, 0] = np.inf, -np.inf
    op = SingleOp("MULTINOMIAL", [logits, constant(21)], result(dtype), "RandomOptions", **seeds)
    check_sequence(backend, op.graph, [op.feeds] * 3)


def test_without_a_seed_no_two_workloads_agree(backend):
    op = SingleOp("RANDOM_UNIFORM", [constant([16])], result(), "RandomOptions")
    (first,), (second,) = op.run(backend), op.run(backend)
    assert first.tolist() != second.tolist()
    assert 0 <= first.min() <= first.max() < 1
