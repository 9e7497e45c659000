"""Layers whose output size ONNX's shape inference and the engines work out differently."""

import numpy as np

from dinfer.ir.dialects.onnx.tensors import decode
from dinfer.ir.graph import Graph, Layer


def has_disputed_size(graph: Graph, layer: Layer) -> bool:
    match layer.op_type:
        case "AveragePool" | "LpPool" | "MaxPool":
            padded = any(layer.attributes.get("pads", ())) or "auto_pad" in layer.attributes
            strided = max(layer.attributes.get("strides", [1])) > min(
                layer.attributes.get("kernel_shape", [1])
            )
            return bool(layer.attributes.get("ceil_mode")) and (padded or strided)
        case "ConvTranspose":
            return bool(layer.attributes.get("auto_pad", b"").startswith(b"SAME"))
        case "Resize" | "Upsample":  # a size times a scale is rounded in float32 by some, and not by others
            scales = _values(graph, layer.inputs[min(2, len(layer.inputs) - 1)]).astype(np.float64)
            return bool((scales * 1024 % 1).any())
        case "Slice" if len(layer.inputs) > 4:
            ends, steps = _values(graph, layer.inputs[2]), _values(graph, layer.inputs[4])
            return bool((steps < 0).any() and (ends >= 2**31 - 1).any())
    return False


def _values(graph: Graph, name: str) -> np.ndarray:
    weight = graph.constants.get(name)
    return decode(graph.tensors[name], weight).ravel() if weight and weight.is_small else np.empty(0)
