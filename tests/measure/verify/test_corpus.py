"""Correct engines raise no alarm on published models, one of each kind."""

import shlex

import numpy as np
import pytest

from tests.measure.verify.planted import statuses, verify
from tests.support import corpus
from tests.support.engines import assert_identical, own_engine


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_resnet8_int8.tflite",
        "dtln_2_hybrid.tflite",
        "microwakeword_okay_nabu_int8.tflite",  # resource variables
        "tflm_keyword_svdf_int8.tflite",  # state that is updated in place
        "ssd_mobilenet_v1_coco_uint8.tflite",  # a custom operator that is not random
        "tract_bidi_lstm.onnx",
    ],
)
def test_every_layer_is_compared_and_passes(name):
    report = verify(corpus.path(name), "--stages", 2)
    assert report["passed"]
    assert set(statuses(report).values()) == {"within"}


def test_a_tflite_repro_gives_litert_the_saved_answers(tmp_path, monkeypatch):
    report = verify(
        corpus.path("mlperf_resnet8_int8.tflite"), "--tolerance-steps", 0, "--save-repro", tmp_path
    )
    monkeypatch.chdir(tmp_path)
    assert verify(*shlex.split(report["repro"]["command"])[2:])["first"] == report["first"]
    inputs, expected, actual = (dict(np.load(f"{name}.npz")) for name in ("inputs", "expected", "actual"))
    assert_identical(actual, own_engine("layer.tflite", inputs))
    assert_identical(expected, own_engine("layer.tflite", inputs, reference_kernels=True))
