"""Small models, optimized and then judged by their format's own engine on the file as it is."""

from dataclasses import replace

import numpy as np

import dinfer
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer.ir.graph.check import check_dataflow
from tests.support.engines import assert_close, assert_identical, litert_interpreter, own_engine
from tests.support.models import onnx_file, ops_of, tflite_file, tflite_graph, tflite_layer

SAME, VALID = 0, 1
RELU = 1


def inputs_for(path, free_size=2):
    graph, rng = read_model(path), np.random.default_rng(1)
    inputs = {}
    for info in map(graph.tensors.get, graph.inputs):
        shape = [size if isinstance(size, int) else free_size for size in info.shape]
        values = rng.normal(0, 3, shape) if info.dtype.kind == "f" else rng.integers(-128, 128, shape)
        inputs[info.name] = np.asarray(values).astype(info.dtype)
    return inputs


def plan_of(path, exact=None, free_sizes=(2,), **options):
    """Unless `exact` says otherwise, TFLite answers must be identical, and ONNX ones equal up to rounding."""
    exact = path.suffix == ".tflite" if exact is None else exact
    with dinfer.load(path, threads=1, **options) as model:
        check_dataflow(model.plan.graph)
        for size in free_sizes:
            inputs = inputs_for(path, size)
            (assert_identical if exact else assert_close)(model.run(inputs), own_engine(path, inputs))
        return model.plan


def ops_after(path, **options):
    return " ".join(ops_of(plan_of(path, **options).graph.layers))


def onnx_case(folder, inputs, layers, outputs="y", opset=21, **constants):
    """Outputs are float tensors of no declared shape, unless they are given with their types."""
    results = outputs if "[" in outputs else ", ".join(f"float[] {name}" for name in outputs.split())
    return onnx_file(folder, f"({inputs}) => ({results}) {{ {layers} }}", opset, **constants)


def tflite_case(folder, inputs, layers, outputs="y", types=None, declared=None, **constants):
    """`inputs` has shapes by name. `types` has a dtype, with any scale and zero point, for all but float32.

    Other tensors get the shapes that LiteRT finds for them, unless `declared` has a placeholder.
    """

    def described(name, shape):
        dtype, *quantized = (types or {}).get(name, ("float32",))
        scales = tuple(np.atleast_1d(quantized[0]).tolist()) if quantized else ()
        axis = quantized[2] if len(quantized) > 2 else None
        quantization = Quantization(scales, (quantized[1],) * len(scales), axis) if quantized else None
        return TensorInfo(name, np.dtype(dtype), shape, quantization)

    computed = [name for layer in layers for name in layer.writes]
    infos = {
        name: described(name, shape) for name, shape in {**dict.fromkeys(computed, ()), **inputs}.items()
    }
    infos |= {name: described(name, constants[name].shape) for name in types or () if name in constants}
    graph = tflite_graph(" ".join(inputs), outputs, layers, infos, **constants)
    interpreter = litert_interpreter(tflite_file(folder, graph), reference_kernels=True)
    found = {item["name"]: tuple(item["shape"].tolist()) for item in interpreter.get_tensor_details()}
    del interpreter  # it maps the file, which is about to be written again
    shapes = {name: found[name] for name in computed} | (declared or {})
    tensors = {**graph.tensors, **{name: described(name, shape) for name, shape in shapes.items()}}
    return tflite_file(folder, replace(graph, tensors=tensors))


def op(text, table=None, **options):
    """A TFLite layer, written as `y = ADD a b`."""
    outputs, _, call = text.partition(" = ")
    op_type, _, inputs = call.partition(" ")
    layer = tflite_layer(op_type, inputs, outputs, table, **options)
    return replace(layer, details={"version": 2}) if op_type == "BROADCAST_TO" else layer  # it has no first


def ops(text):
    return [op(part.strip()) for part in text.split(";")]


def conv(text, padding=VALID, stride=1, dilation=1, **options):
    depthwise = "DEPTHWISE" in text
    options |= {"padding": padding, "stride_h": stride, "stride_w": stride}
    options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
    options |= {"depth_multiplier": 1} if depthwise else {}
    return op(text, "DepthwiseConv2DOptions" if depthwise else "Conv2DOptions", **options)


def pool(text, padding=VALID, stride=1, size=3):
    sizes = {"stride_h": stride, "stride_w": stride, "filter_height": size, "filter_width": size}
    return op(text, "Pool2DOptions", padding=padding, **sizes)


def int32(*values):
    return np.array(values, np.int32)


def int64(*values):
    return np.array(values, np.int64)
