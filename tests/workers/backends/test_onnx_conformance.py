"""ONNX's own node cases, through `dinfer.load`. The reference explains those that do not pass."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dinfer


def product(*parts):
    """Every name made of one word from each part, where `-` stands for no word."""
    names = [""]
    for part in parts:
        names = [name if word == "-" else f"{name}_{word}" for name in names for word in part.split()]
    return {f"test{name}" for name in names}


SMALL_LOG = "logsoftmax_small_log_probability"
AXES = "axis_0 axis_1 axis_-1"
# By the reason's name in docs/reference/operators.md.
FAIL_ON_BOTH = {
    "Random": product("bernoulli", "- double seed", "- expanded"),
    "Lossy expansion": product(SMALL_LOG, "float32 float64", AXES, "expanded expanded_ver18"),
    "Divisor": product("averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"),
}
FAIL_ON_DEFAULT = {
    "Other generator": product("training_dropout", "- default", "- mask"),
    "Fourier rounding": product("dft", "- axis inverse rfft irfft", "- opset19")
    | product("stft", "- with_window"),
    "Small logarithms": product(SMALL_LOG, "float32 float64", AXES)
    | product("sce_small_loss", "float32 float64", "none sum mean", "- expanded"),
    "Last digit": product("attention_4d_causal_fp16 geglu_tanh_expanded"),
}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_native(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.type.__module__ == "numpy"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Those whose inputs and outputs are all tensors of NumPy's own types, each with its file."""
    folder, found = tmp_path_factory.mktemp("onnx_cases"), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        from onnx.backend.test.case.node import collect_testcases

        collected = collect_testcases()
    for case in collected:
        data_sets = [[list(map(as_array, side)) for side in data_set] for data_set in case.data_sets]
        if all(is_native(value) for inputs, outputs in data_sets for value in inputs + outputs):
            onnx.save(case.model, path := folder / f"{case.name}.onnx")
            found.append((case, path, data_sets))
    return found


def run_case(case, path, data_sets, backends):
    with dinfer.load(path, backends=backends, threads=1) as model:
        for inputs, outputs in data_sets:
            results = model.run({info.name: value for info, value in zip(model.inputs, inputs, strict=True)})
            for info, expected in zip(model.outputs, map(np.asarray, outputs), strict=True):
                actual = results[info.name]
                assert actual.shape == expected.shape
                if expected.dtype.kind in "OSU":
                    texts = [text.encode() if isinstance(text, str) else text for text in expected.flat]
                    assert list(actual.flat) == texts
                elif expected.dtype.kind in "biu":
                    np.testing.assert_array_equal(actual, expected, strict=True)
                else:
                    np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize(
    ("backends", "listed", "fewest"),
    [(["reference"], {}, 1930), (None, FAIL_ON_DEFAULT, 1900)],
    ids=["reference", "default"],
)
def test_only_the_listed_cases_fail(cases, backends, listed, fewest):
    failures = {}
    for case, path, data_sets in cases:
        try:
            run_case(case, path, data_sets, backends)
        except (AssertionError, dinfer.Error) as error:
            failures[case.name] = error
    passed = len(cases) - len(failures)
    print(f"{passed} of {len(cases)} pass")
    expected = set().union(*FAIL_ON_BOTH.values(), *listed.values())
    # A listed case gives other numbers. It is neither refused nor an error.
    surprises = {
        name: " ".join(str(error).split())[:300]
        for name, error in failures.items()
        if name not in expected or isinstance(error, dinfer.Error)
    }
    assert surprises == {}
    assert expected - failures.keys() == set(), "these pass now, so take them off the list"
    assert passed >= fewest


def test_the_page_gives_every_reason_with_its_count():
    page = (Path(__file__).parents[3] / "docs/reference/operators.md").read_text()
    for reason, names in (FAIL_ON_BOTH | FAIL_ON_DEFAULT).items():
        assert f"| {reason} | {len(names)} |" in page
