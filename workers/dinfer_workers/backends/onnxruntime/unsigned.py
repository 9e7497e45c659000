"""Restates int8 tensors as uint8, for which onnxruntime has its fast and exact kernels on x86."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from dinfer.backend import Graph, Layer, TensorInfo, constant_value
from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects.onnx.bodies import with_rewritten_bodies
from dinfer_workers.backends.onnxruntime.saturation import kernels_saturate

_QUANTIZE, _DEQUANTIZE = "onnx.QuantizeLinear", "onnx.DequantizeLinear"
# The places of the second factor and of its zero point.
_FACTORS = {
    "ConvInteger": (1, 3),
    "MatMulInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "com.microsoft:DynamicQuantizeMatMul": (1, 3),
    "com.microsoft:MatMulIntegerToFloat": (1, 5),
    "com.microsoft:QGemm": (3, 5),
}
_FUSED_PRODUCTS = {"Conv", "Gemm", "MatMul"}
_MOVED_THROUGH = {"Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def with_unsigned_activations(graph: Graph) -> Graph:
    """For a lowered graph. The real numbers stay exactly as they were.

    onnxruntime does this itself only for a tensor that one layer reads. Elsewhere it would compute in float.
    """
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


def with_unsigned_factors(graph: Graph) -> Graph:
    """On AVX2 a product of uint8 and int8 saturates, and the option against that converts only constants.

    In a body, it converts not even the constants that the body captures.
    """
    layers = tuple(
        with_rewritten_bodies(graph, layer, _may_saturate, with_unsigned_factors, graph.details)
        for layer in graph.layers
    )
    graph = graph if layers == graph.layers else replace(graph, layers=layers)
    places = dict(filter(None, (_signed_factor(graph, layer) for layer in graph.layers)))
    if not places or not kernels_saturate():
        return graph

    def rewrite(editor: Editor, layer: Layer) -> None:
        if layer.name not in places:
            return
        (factor, zero), layers = places[layer.name], []
        inputs = [*layer.inputs, *[""] * (zero + 1 - len(layer.inputs))]
        if not inputs[zero]:
            shape = graph.tensors[inputs[1]].static_shape if layer.op == _DEQUANTIZE else ()
            inputs[zero] = editor.store(f"{layer.name}/zero", np.zeros(shape or (), np.int8))
        for place in (factor, zero):
            layers += _plus_128(editor, editor.graph.tensors[inputs[place]])
            inputs[place] = layers[-1].outputs[0]
        editor.substitute(layer, *((new, [layer]) for new in (*layers, replace(layer, inputs=tuple(inputs)))))

    return sweep(graph, rewrite)


def _may_saturate(body: Graph) -> bool:
    inside = (inner for outer in body.layers for inner in outer.walk())
    return (
        any(layer.op_type in _FACTORS or layer.op == _DEQUANTIZE for layer in inside) and kernels_saturate()
    )


def _signed_factor(graph: Graph, layer: Layer) -> tuple[str, tuple[int, int]] | None:
    """For a product by computed int8 values: the layer that reads those, and its places as in `_FACTORS`."""
    if layer.op_type in _FACTORS and graph.tensors[layer.inputs[0]].dtype != np.int8:
        places = _FACTORS[layer.op_type]
    elif layer.op_type in _FUSED_PRODUCTS:
        source = graph.producers.get(layer.inputs[1])
        while source and source.op_type in _MOVED_THROUGH:
            source = graph.producers.get(source.inputs[0])
        if source is None or source.op != _DEQUANTIZE or _is_converted_anyway(graph, source):
            return None
        layer, places = source, (0, 2)
    else:
        return None
    factor = layer.inputs[places[0]]
    is_signed = graph.tensors[factor].dtype == np.int8 and factor not in graph.constants
    return (layer.name, places) if is_signed else None


def _is_converted_anyway(graph: Graph, dequantize: Layer) -> bool:
    name, zero = dequantize.inputs[0], (*dequantize.inputs, "")[2]
    is_pair = name in graph.producers and graph.producers[name].op == _QUANTIZE
    is_private = len(graph.consumers[name]) == 1 and name not in graph.results
    return is_pair and is_private and zero in graph.constants and graph.tensors[zero].shape == ()


def _plus_128(editor: Editor, signed: TensorInfo) -> list[Layer]:
    wide, shifted, unsigned = (
        editor.declare(TensorInfo(f"{signed.name}/unsigned", np.dtype(dtype), signed.shape)).name
        for dtype in (np.int32, np.int32, np.uint8)
    )
    shift = editor.store(f"{signed.name}/shift", np.array(128, np.int32))
    return [
        Layer(editor.new_name(wide), "onnx.Cast", (signed.name,), (wide,), {"to": TensorProto.INT32}),
        Layer(editor.new_name(shifted), "onnx.Add", (wide, shift), (shifted,)),
        Layer(editor.new_name(unsigned), "onnx.Cast", (shifted,), (unsigned,), {"to": TensorProto.UINT8}),
    ]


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
