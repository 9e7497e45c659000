"""The last layer of an SSD detector."""

from collections.abc import Mapping

import numpy as np
from flatbuffers import flexbuffers

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.slicing import PAST_LAST
from dinfer.compiler.lowering.tflite_to_onnx.table import rule

_DEFAULT_PER_CLASS = 100


@rule("CUSTOM:TFLite_Detection_PostProcess")
def detection_postprocess(b: OnnxBuilder) -> list[Value]:
    """A batch of one. Places beyond the last detection hold 0."""
    options = _options(b)
    most = int(options["max_detections"])
    if options["max_classes_per_detection"] != 1:
        raise Refusal("it gives several classes for each detection")
    corners = _corners(b.real(0).squeeze([0]), b.real(2), options)
    scores = b.real(1).squeeze([0]).slice(1, -int(options["num_classes"]), PAST_LAST)  # less any background
    if options.get("use_regular_nms"):
        per_class = min(int(options.get("detections_per_class", _DEFAULT_PER_CLASS)), most)
        by_class = scores.transpose((1, 0))
        kept = _suppressed(corners, by_class, per_class, options)
        found = by_class.op("GatherND", kept)
        confidences, best = b.ops("TopK", 2, found, found.op("Shape").op("Min", most))
        classes, boxes = (_column(kept, column).op("Gather", best) for column in (0, 1))
    else:
        peaks = scores.op("ReduceMax", [1], keepdims=0)
        boxes = _column(_suppressed(corners, peaks.unsqueeze([0]), most, options), 1)
        classes = scores.op("Gather", boxes).op("ArgMax", axis=1, keepdims=0)
        confidences = peaks.op("Gather", boxes)
    count = boxes.op("Shape")
    columns = corners.op("Gather", boxes), classes.cast(np.float32), confidences
    padded = (
        x.op("Pad", [0, most - count], None, [0]).reshape([1, most, *[4][: x.rank - 1]]) for x in columns
    )
    return [*padded, count.cast(np.float32)]


def _options(b: OnnxBuilder) -> Mapping[str, float]:
    try:
        options = flexbuffers.Loads(b.option("custom_options"))
        return {key: float(value) for key, value in options.items() if isinstance(value, int | float)}
    except Exception as error:  # the parser fails in many ways on bytes that are not its own
        raise Refusal(f"its options are damaged ({error!r})") from None


def _corners(encodings: Value, anchors: Value, options: Mapping[str, float]) -> Value:
    """From centres and sizes, relative to the anchors'."""
    offsets = encodings.slice(1, 0, 4) / np.array([options[f"{name}_scale"] for name in "yxhw"], np.float32)
    sizes = anchors.slice(1, 2, 4)
    centres = offsets.slice(1, 0, 2) * sizes + anchors.slice(1, 0, 2)
    halves = offsets.slice(1, 2, 4).op("Exp") * 0.5 * sizes
    return (centres - halves).op("Concat", centres + halves, axis=1)


def _suppressed(corners: Value, scores: Value, most: int, options: Mapping[str, float]) -> Value:
    """The class and the box of each detection that is kept. `scores` has a row for each class."""
    # ONNX wants a score above the threshold, and LiteRT one that reaches it.
    least = np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf))
    limits = [most], *np.array([[options["nms_iou_threshold"]], [least]], np.float32)
    return corners.unsqueeze([0]).op("NonMaxSuppression", scores.unsqueeze([0]), *limits).slice(1, 1, 3)


def _column(table: Value, column: int) -> Value:
    return table.op("Gather", np.array(column, np.int64), axis=1)
