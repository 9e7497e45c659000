"""Non-maximum suppression and the SSD post-processor, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from dinfer.errors import InputError
from tests.support.engines import assert_close
from tests.support.single_op import (
    SingleOp,
    Tensor,
    constant,
    quantization,
    result,
    run_both,
)

OPTIONS = {
    "num_classes": 4,
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


@pytest.mark.parametrize("sigma", [None, 0, 0.3])
@pytest.mark.parametrize(
    ("most", "overlap", "least"), [(10, 0.3, 0.1), (80, 0.5, 0.6), (5, 0, 0), (30, 1, 0.2), (4, 0.5, 2)]
)
def test_non_max_suppression(backend, rng, sigma, most, overlap, least):
    corners, scores = (Tensor(rng.random(shape, np.float32)) for shape in [(60, 4), 60])
    operands = [corners, scores, constant(most), constant(overlap, "float32"), constant(least, "float32")]
    if sigma is None:
        SingleOp("NON_MAX_SUPPRESSION_V4", operands, [result("int32")] * 2).check(backend)
    else:
        results = [result("int32"), result(), result("int32")]
        SingleOp("NON_MAX_SUPPRESSION_V5", [*operands, constant(sigma, "float32")], results).check(backend)


def detector(rng, dtype="float32", background=1, numbers=4, batch=1, **options):
    """In uint8, many scores are equal."""

    def stored(values, scale, zero=0):
        if dtype == "float32":
            return Tensor(values.astype(dtype))
        return Tensor((values / scale + zero).clip(0, 255).astype(dtype), quantization(scale, zero))

    anchors = np.concatenate([rng.random((150, 2)), rng.uniform(0.2, 0.6, (150, 2))], axis=1)
    operands = [
        stored(rng.normal(size=(batch, 150, numbers)), 0.03, 128),
        stored(rng.random((batch, 150, 4 + background)), 1 / 16),
        stored(anchors, 1 / 255).as_constant(),
    ]
    encoded = bytes(flexbuffers.Dumps(OPTIONS | options))
    return SingleOp("CUSTOM:TFLite_Detection_PostProcess", operands, [result()] * 4, custom_options=encoded)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 0, "numbers": 6},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2, "background": 0},
        {"use_regular_nms": True, "max_detections": 300, "nms_score_threshold": 0.75},
    ],
    ids=str,
)
def test_detection_postprocess(backend, rng, dtype, options):
    detector(rng, dtype, **options).check(backend)


def test_several_classes_for_each_detection(backend, rng):
    detector(rng, max_classes_per_detection=3).check(backend)


@pytest.mark.parametrize("least", [0.98, 2.0])
def test_places_that_litert_leaves_unset_hold_zero(backend, rng, least):
    op = detector(rng, max_detections=50, nms_score_threshold=least)
    ((actual, expected),) = run_both(backend, op.graph, [op.feeds])
    count = int(expected[3].item())
    assert actual[3].item() == count < 50
    assert_close([part[:, :count] for part in actual[:3]], [part[:, :count] for part in expected[:3]])
    assert not any(part[:, count:].any() for part in actual[:3])


def test_bad_options_are_refused_and_a_batch_is_the_requests_fault(backend, rng):
    assert "nms_iou_threshold" in detector(rng, nms_iou_threshold=0.0).refusal(backend)
    assert "damaged or incomplete" in detector(rng, num_classes=None).refusal(backend)
    with pytest.raises(InputError, match="a batch of one"):
        detector(rng, batch=2).run(backend)
