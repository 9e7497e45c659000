import numpy as np
import pytest

from dinfer.runtime.decoding.sampling import sample

CHANCES = np.array([0.05, 0.5, 0.15, 0.3])


def shares(logits, temperature, top_p, draws=1000):
    """Evenly spaced draws, so that each token's share is its chance, to one draw."""
    settings = np.array([(temperature, top_p, (n + 0.5) / draws) for n in range(draws)])
    return np.bincount(sample(np.tile(logits, (draws, 1)), settings), minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (2, 1, CHANCES**0.5),
        (0, 1, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
        (1, 0.79, [0, 0.5, 0, 0.3]),
        (1, 0.81, [0, 0.5, 0.15, 0.3]),
        (1, 1e-9, [0, 1, 0, 0]),
        (0.5, 0.6, [0, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_token_has_its_chance(temperature, top_p, weights, dtype):
    found = shares(np.log(CHANCES).astype(dtype), temperature, top_p)
    np.testing.assert_allclose(found, np.divide(weights, sum(weights)), atol=1.5e-3)


def test_a_nucleus_may_hold_most_of_the_vocabulary():
    found = shares(np.linspace(0, 1e-4, 1000, dtype=np.float32), 1, 0.4995)
    np.testing.assert_array_equal(found.nonzero()[0], np.arange(500, 1000))


def test_a_barred_token_is_never_drawn():
    logits = np.array([[-np.inf, 0, 0, -np.inf]] * 2, np.float32)
    assert sample(logits, np.array([(1, 1, 0), (1, 1, np.nextafter(1, 0))])).tolist() == [1, 2]


def test_a_row_with_no_numbers_spoils_no_other():
    logits = np.array([[0, np.nan], [0, 1], [np.inf, 0]], np.float32)
    assert sample(logits, np.array([(1, 1, 0.5), (0, 1, 0), (0, 1, 0)])).tolist() == [-1, 1, -1]
