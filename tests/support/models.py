"""Small models, written for a test."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import dinfer
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.hub import download
from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def onnx_model(text, opset=21, **constants):
    """`text` is a graph in ONNX's own syntax, less its name."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items())
    return model


def onnx_file(folder, text, opset=21, name="model", **constants):
    onnx.save(onnx_model(text, opset, **constants), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def tflite_layer(op, inputs, outputs, table=None, **options):
    inputs, outputs = tuple(inputs.split()), tuple(outputs.split())
    name = outputs[0] if outputs else f"{op} {' '.join(inputs)}"
    return Layer(name, f"tflite.{op}", inputs, outputs, options, details={"options": table} if table else {})


def tflite_graph(inputs, outputs, layers, tensors, **constants):
    """`tensors` has the shape of each float32 tensor that is not a constant, or else its whole TensorInfo."""
    infos = {n: TensorInfo(n, value.dtype, value.shape) for n, value in constants.items()}
    for name, given in tensors.items():
        infos[name] = given if isinstance(given, TensorInfo) else TensorInfo(name, np.dtype("float32"), given)
    weights = {name: Weight.of(value) for name, value in constants.items()}
    return Graph(
        "tflite", "model", tuple(inputs.split()), tuple(outputs.split()), tuple(layers), infos, weights
    )


def tflite_file(folder, graph):
    get_dialect("tflite").write(graph, folder / "model.tflite")
    return folder / "model.tflite"


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32)


def minilm():
    try:
        return download(MINILM)
    except dinfer.Error as error:
        pytest.skip(f"no model hub: {error}")


def minilm_inputs(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def ops_of(layers):
    return [layer.op_type for layer in layers]
