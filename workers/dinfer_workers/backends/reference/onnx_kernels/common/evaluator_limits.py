"""What onnx.reference loads, and then fails on or gets wrong. It is refused before any request."""

import importlib.util
from collections.abc import Callable, Collection, Mapping
from typing import Any

from dinfer_workers.backends.reference.kernel import Site, require

_LOSS_REDUCTIONS = {"reduction": (b"none", b"sum", b"mean")}
_SCATTER_REDUCTIONS = {"reduction": (b"none", b"add", b"mul", b"max", b"min", b"mean")}

# The values that an option may have, where ONNX's checker or its specification allows more.
_OPTIONS: Mapping[str, Mapping[str, Collection[Any]]] = {
    "BitShift": {"direction": (b"LEFT", b"RIGHT")},
    "DepthToSpace": {"mode": (b"DCR", b"CRD")},
    "GridSample": {"padding_mode": (b"zeros", b"border", b"reflection")},
    "LayerNormalization": {"stash_type": (1,)},
    "NegativeLogLikelihoodLoss": _LOSS_REDUCTIONS,
    "Pad": {"mode": (b"constant", b"reflect", b"edge", b"wrap")},
    "RMSNormalization": {"stash_type": (1,)},
    "RoiAlign": {
        "mode": (b"avg", b"max"),
        "coordinate_transformation_mode": (b"half_pixel", b"output_half_pixel"),
    },
    "ScatterElements": _SCATTER_REDUCTIONS,
    "ScatterND": _SCATTER_REDUCTIONS,
    "SoftmaxCrossEntropyLoss": _LOSS_REDUCTIONS,
    "SpaceToDepth": {"mode": (b"DCR", b"CRD")},
    "StringNormalizer": {"case_change_action": (b"LOWER", b"UPPER", b"NONE")},
    "TfIdfVectorizer": {"mode": (b"TF", b"IDF", b"TFIDF")},
    "ai.onnx.ml:LinearRegressor": {"post_transform": (b"NONE",)},
    "ai.onnx.ml:Normalizer": {"norm": (b"L1", b"L2")},
    "ai.onnx.ml:SVMRegressor": {"post_transform": (b"NONE",)},
    "ai.onnx.ml:TreeEnsemble": {"post_transform": (0,)},
    "ai.onnx.ml:TreeEnsembleRegressor": {"post_transform": (b"NONE",)},
}
# How many scores a classifier has. From a single one, onnx.reference derives other answers than engines do.
_SCORES: Mapping[str, Callable[[Mapping[str, Any]], int]] = {
    "ai.onnx.ml:LinearClassifier": lambda options: len(options["intercepts"]),
    "ai.onnx.ml:TreeEnsembleClassifier": lambda options: len(set(options.get("class_ids", ()))),
}


def refuse_beyond_limits(site: Site, opset: int) -> None:
    op_type, limits = site.layer.op_type, dict(_OPTIONS.get(site.layer.op_type, {}))
    if op_type == "GridSample":
        limits["mode"] = (b"nearest", *((b"bilinear", b"bicubic") if opset < 20 else (b"linear", b"cubic")))
    for option, allowed in limits.items():
        value: Any = site.options.get(option)
        shown = value.decode(errors="replace") if isinstance(value, bytes) else value
        require(value is None or value in allowed, f"{option} {shown!r} is not implemented")
    if op_type == "DeformConv":
        shapes = [info.shape for info in (site.input(0), site.input(1)) if info.shape is not None]
        require(all(len(shape) == 4 for shape in shapes), "it is implemented for two spatial axes only")
    if op_type == "ai.onnx.ml:OneHotEncoder":
        require(len(site.input(0).shape or ()) <= 2, "it is implemented up to rank 2 only")
    if op_type == "ai.onnx.ml:Normalizer":
        require("norm" in site.options, "norm 'MAX' is not implemented")
    if op_type in ("ai.onnx.ml:LinearClassifier", "ai.onnx.ml:LinearRegressor"):
        require("intercepts" in site.options, "it is not implemented without intercepts")
    if op_type in _SCORES:
        require(_SCORES[op_type](site.options) > 1, "one score for two classes is not implemented")
    if op_type == "ImageDecoder":
        require(importlib.util.find_spec("PIL"), "it needs Pillow, which is not installed")
