"""A model of any size, written a layer at a time with each format's own library, and its answers by NumPy.

Each layer is x + tanh(x Wᵀ), so every weight shows in the result.
"""

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper

_TFLITE_HEAD_BYTES = 1 << 20


def write_large_model(path, layers, width, requests=3, hole=0):
    """Gives pairs of the input `x` and the output `y`. ONNX gets external data, TFLite appended buffers.

    `hole` bytes that take no room come before the weights.
    """
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((requests, width), np.float32)
    is_onnx, values, offsets = path.suffix == ".onnx", inputs, []
    with (path.with_suffix(".data") if is_onnx else path).open("wb") as file:
        file.seek(hole + (0 if is_onnx else _TFLITE_HEAD_BYTES))
        for _ in range(layers):
            weight = rng.random((width, width), np.float32)
            weight -= 0.5
            weight *= width**-0.5
            offsets.append(file.tell())
            weight.tofile(file)
            values = values + np.tanh(values @ weight.T)
        if not is_onnx:
            file.seek(0)
            file.write(_tflite_head(offsets, width))
    if is_onnx:
        onnx.save(_onnx_model(offsets, width, path.with_suffix(".data").name), path)
    return list(zip(inputs[:, None], values[:, None], strict=True))


def _onnx_model(offsets, width, location):
    names = ["x", *(f"h{index}" for index in range(1, len(offsets))), "y"]
    nodes, weights = [], []
    for index, offset in enumerate(offsets):
        weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=(width, width))
        weight.data_location = TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", 4 * width * width)):
            weight.external_data.add(key=key, value=str(value))
        weights.append(weight)
        nodes += [
            helper.make_node("Gemm", [names[index], weight.name], [f"p{index}"], transB=1),
            helper.make_node("Tanh", [f"p{index}"], [f"t{index}"]),
            helper.make_node("Add", [names[index], f"t{index}"], [names[index + 1]]),
        ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, width))] for name in "xy")
    graph = helper.make_graph(nodes, "large", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _tflite_head(offsets, width):
    graph = schema.SubGraphT(tensors=[], operators=[])
    buffers = [schema.BufferT(), *(schema.BufferT(offset=at, size=4 * width * width) for at in offsets)]

    def tensor(name, rows=1, buffer=0):
        graph.tensors.append(schema.TensorT(shape=[rows, width], buffer=buffer, name=name))
        return len(graph.tensors) - 1

    def apply(code, operands, name, options=None):
        kind = getattr(schema.BuiltinOptions, options or "NONE")
        table = getattr(schema, f"{options}T")() if options else None
        graph.operators.append(schema.OperatorT(code, operands, [tensor(name)], kind, table))
        return graph.operators[-1].outputs[0]

    graph.inputs = [value := tensor("x")]
    for index in range(len(offsets)):
        weight = tensor(f"w{index}", width, index + 1)
        product = apply(0, [value, weight, -1], f"p{index}", "FullyConnectedOptions")
        value = apply(2, [value, apply(1, [product], f"t{index}")], f"h{index + 1}", "AddOptions")
    graph.tensors[value].name, graph.outputs = "y", [value]
    operators = (getattr(schema.BuiltinOperator, name) for name in ("FULLY_CONNECTED", "TANH", "ADD"))
    codes = [schema.OperatorCodeT(code, None, 1, code) for code in operators]
    builder = flatbuffers.Builder()
    builder.Finish(schema.ModelT(3, codes, [graph], buffers=buffers).Pack(builder), b"TFL3")
    assert len(builder.Output()) <= _TFLITE_HEAD_BYTES
    return builder.Output()
