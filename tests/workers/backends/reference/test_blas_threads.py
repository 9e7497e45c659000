"""A run uses the backend's number of threads, and leaves the process's setting as it found it."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dinfer.errors import InputError
from dinfer_workers.backends.reference.blas_threads import blas_threads
from dinfer_workers.backends.reference.kernel import kernel_table
from tests.support.single_op import SingleOp, random, result


def threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def three_threads():
    if not threads():
        pytest.skip("this NumPy's BLAS has no setting for threads")
    with threadpool_limits(3, "blas"):
        yield


@pytest.mark.parametrize("count", [1, 2])
def test_even_a_failed_run_restores_the_setting(backend, rng, monkeypatch, count):
    def complain(_data):
        raise ValueError(f"threads: {min(threads())}")

    monkeypatch.setitem(kernel_table("tflite").builders, "COMPLAIN", (lambda site: complain, None, None))
    backend.threads = count
    with pytest.raises(InputError, match=f"threads: {count}"):
        SingleOp("COMPLAIN", [random(rng, 1)], result()).run(backend)
    assert threads() == {3}


def test_the_last_of_overlapping_runs_restores_it():
    first, second = blas_threads(1), blas_threads(2)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert min(threads()) == 1
    assert threads() == {3}
