"""Non-maximum suppression, alone and as the last layer of an SSD detector."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED,
    Quantized,
    dtype_of,
    require_rank,
)
from dinfer_workers.backends.reference.tflite_kernels.searching import descending


class _Boxes:
    """Boxes given by any two opposite corners."""

    def __init__(self, corners: Array) -> None:
        first, second = corners.reshape(corners.shape[0], 2, 2).transpose(1, 2, 0)
        self._low, self._high = np.minimum(first, second), np.maximum(first, second)
        self._areas = (self._high - self._low).prod(axis=0)

    def overlaps(self, one: int) -> Array:
        """The intersection over union of one box with each."""
        sides = np.minimum(self._high, self._high[:, [one]]) - np.maximum(self._low, self._low[:, [one]])
        shared = np.maximum(sides, 0).prod(axis=0)
        return np.where(shared > 0, shared / (self._areas + self._areas[one] - shared), 0)


@kernel("NON_MAX_SUPPRESSION_V4", inputs=5, outputs=2)
@kernel("NON_MAX_SUPPRESSION_V5", inputs=6, outputs=3)
def non_max_suppression(site: Site) -> Kernel:
    """Of boxes with equal scores the first wins, where LiteRT's choice is arbitrary."""
    dtype_of(*site.inputs[:2], *site.inputs[3:], *site.outputs[1:-1], among=FLOAT)
    dtype_of(site.input(2), site.output, site.outputs[-1], among=("int32",))

    def run(
        corners: Array, scores: Array, most: Array, overlap: Array, least: Array, sigma: Array | None = None
    ) -> tuple[Array, ...]:
        softness = 0 if sigma is None else sigma.item()
        if softness < 0:
            raise ValueError(f"sigma is {softness}, which is negative")
        boxes, scores = _Boxes(corners), scores.reshape(len(corners))
        indices, kept_scores = np.zeros((2, *sizes_of([most.item()])))
        candidates, count = scores > least.item(), 0
        while count < len(indices) and candidates.any():
            best = int(np.where(candidates, scores, -np.inf).argmax())
            indices[count], kept_scores[count] = best, scores[best]
            count += 1
            overlaps = boxes.overlaps(best)
            if softness:
                scores = scores * np.exp(-0.5 / softness * overlaps * overlaps)
            candidates &= (overlaps < overlap.item()) & (scores > least.item())
            candidates[best] = False
        return (indices, np.array(count)) if sigma is None else (indices, kept_scores, np.array(count))

    return run


@dataclass(frozen=True, slots=True)
class _Detector:
    classes: int
    detections: int
    classes_per_detection: int
    detections_per_class: int
    is_regular: bool
    least_score: np.float32
    most_overlap: np.float32
    scales: Array

    @classmethod
    def of(cls, site: Site) -> "_Detector":
        encoded = site.option("custom_options")
        try:
            options = flexbuffers.Loads(encoded)
            detector = cls(
                classes=int(options["num_classes"]),
                detections=int(options["max_detections"]),
                classes_per_detection=int(options["max_classes_per_detection"]),
                detections_per_class=int(options.get("detections_per_class", 100)),
                is_regular=bool(options.get("use_regular_nms")),
                least_score=np.float32(options["nms_score_threshold"]),
                most_overlap=np.float32(options["nms_iou_threshold"]),
                scales=np.array([options[f"{name}_scale"] for name in "yxhw"], np.float32),
            )
        except Exception as error:  # the parser fails in many ways on bytes that are not its own
            raise Refusal(f"its options are damaged or incomplete ({error!r})") from None
        require(min(detector.classes, detector.classes_per_detection) > 0, "it has no classes")
        require(detector.detections >= 0, "max_detections is negative")
        require(detector.detections_per_class > 0 or not detector.is_regular, "no class may be detected")
        require(0 < detector.most_overlap <= 1, "nms_iou_threshold is not in (0, 1]")
        return detector

    def decode(self, encodings: Array, anchors: Array) -> Array:
        """From centres and sizes, relative to the anchors', to corners."""
        offsets = encodings.astype(np.float64) / self.scales
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (np.exp(offsets[:, 2:]) / 2 * anchors[:, 2:]).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def suppress(self, corners: Array, scores: Array, most: int) -> list[int]:
        """The best boxes that do not overlap a better one, best first."""
        order = np.flatnonzero(scores >= self.least_score)
        order = order[descending(scores[order])]
        boxes, candidates = _Boxes(corners[order]), np.ones(len(order), bool)
        kept: list[int] = []
        while len(kept) < most and candidates.any():
            best = int(candidates.argmax())
            kept.append(order[best])
            candidates &= boxes.overlaps(best) <= self.most_overlap
            candidates[best] = False
        return kept

    def class_by_class(self, corners: Array, scores: Array) -> tuple[Array, Array]:
        """Each detection's box and class, as columns."""
        most = min(self.detections_per_class, self.detections)
        found = [(box, c) for c in range(self.classes) for box in self.suppress(corners, scores[:, c], most)]
        boxes, classes = np.array(found, np.int64).reshape(-1, 2).T
        best = descending(scores[boxes, classes])[: self.detections, None]
        return boxes[best], classes[best]

    def all_at_once(self, corners: Array, scores: Array) -> tuple[Array, Array]:
        """Each detection's box, as a column, and its best classes."""
        boxes = np.array(self.suppress(corners, scores.max(axis=1), self.detections), np.int64)
        return boxes[:, None], descending(scores[boxes])[:, : self.classes_per_detection]


@kernel("CUSTOM:TFLite_Detection_PostProcess", inputs=3, outputs=4)
def detection_postprocess(site: Site) -> Kernel:
    """A batch of one, with fast or regular suppression. Places beyond the last detection hold 0."""
    detector = _Detector.of(site)
    dtype_of(*site.outputs, among=FLOAT)
    require_rank(3, *site.inputs[:2])
    real_encodings, real_scores = _to_real(site.input(0)), _to_real(site.input(1))
    real_anchors = site.prepare(2, _to_real(site.input(2)))
    select = detector.class_by_class if detector.is_regular else detector.all_at_once
    places = detector.detections * detector.classes_per_detection
    stride = 1 if detector.is_regular else detector.classes_per_detection

    def run(encodings: Array, scores: Array, anchors: Array) -> tuple[Array, ...]:
        anchors = real_anchors(anchors)
        if not encodings.shape[:-1] == scores.shape[:-1] == (1, anchors.shape[0]):
            raise ValueError(f"it takes a batch of one, with a box and scores for {len(anchors)} anchors")
        if scores.shape[-1] - detector.classes not in (0, 1):
            raise ValueError(f"it takes scores for {detector.classes} classes, after any background")
        corners = detector.decode(real_encodings(encodings[0, :, :4]), anchors)
        scores = real_scores(scores[0, :, -detector.classes :])
        boxes, classes = select(corners, scores)
        table = np.zeros((1, places, 6), np.float32)
        rows = stride * np.arange(len(boxes))[:, None] + np.arange(classes.shape[1])
        table[0, rows, :4], table[0, rows, 4], table[0, rows, 5] = (
            corners[boxes],
            classes,
            scores[boxes, classes],
        )
        return table[..., :4], table[..., 4], table[..., 5], np.array([len(boxes)])

    return run


def _to_real(info: TensorInfo) -> Callable[[Array], Array]:
    if dtype_of(info, among=FLOAT + QUANTIZED).kind == "f":
        return lambda values: values
    source = Quantized.of(info)
    return lambda values: source.centred(values, np.float32) * np.float32(source.scale)
