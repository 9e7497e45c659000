"""Restates a lowered graph's int8 activations as uint8, for which onnxruntime has its fast kernels on x86.

It does so itself only for a tensor that one layer reads. Elsewhere it would compute in float.
"""

from dataclasses import replace

import numpy as np

from dinfer.backend import Graph, Layer, TensorInfo, constant_value
from dinfer.passes.editor import Editor, sweep

_QUANTIZE, _DEQUANTIZE = "onnx.QuantizeLinear", "onnx.DequantizeLinear"


def with_unsigned_activations(graph: Graph) -> Graph:
    """The real numbers stay exactly as they were."""
    twins: dict[str, str] = {}

    def rewrite(editor: Editor, layer: Layer) -> None:
        if layer.op not in (_QUANTIZE, _DEQUANTIZE):
            return
        signed = graph.tensors[layer.outputs[0] if layer.op == _QUANTIZE else layer.inputs[0]]
        if signed.dtype != np.int8 or signed.name in graph.constants or graph.tensors[layer.inputs[2]].shape:
            return
        zero = editor.store(
            f"{layer.inputs[2]}/unsigned", np.array(_shifted(graph, layer.inputs[2]), np.uint8)
        )
        is_new = signed.name not in twins
        if is_new:
            twins[signed.name] = editor.declare(
                TensorInfo(signed.name, np.dtype(np.uint8), signed.shape)
            ).name
        twin = editor.graph.tensors[twins[signed.name]]
        if layer.op == _DEQUANTIZE:
            layers = _converting(editor, signed, twin) if is_new else []
            layers.append(replace(layer, inputs=(twin.name, layer.inputs[1], zero)))
        else:
            layers = [replace(layer, inputs=(*layer.inputs[:2], zero), outputs=(twin.name,))]
            layers += _converting(editor, twin, signed)  # dropped with its last reader
        editor.substitute(layer, *((new, [layer]) for new in layers))

    return sweep(graph, rewrite)


def _shifted(graph: Graph, zero_point: str) -> int:
    return int(constant_value(graph, zero_point)) + 128


def _converting(editor: Editor, source: TensorInfo, result: TensorInfo) -> list[Layer]:
    def parameters(info: TensorInfo) -> tuple[str, str]:
        zero = np.array(128 if info.dtype == np.uint8 else 0, info.dtype)
        return editor.store(f"{info.name}/one", np.array(1, np.float32)), editor.store(
            f"{info.name}/zero", zero
        )

    middle = editor.declare(TensorInfo(f"{source.name}/float", np.dtype(np.float32), source.shape)).name
    return [
        Layer(editor.new_name(middle), _DEQUANTIZE, (source.name, *parameters(source)), (middle,)),
        Layer(editor.new_name(middle), _QUANTIZE, (middle, *parameters(result)), (result.name,)),
    ]
