"""Folders of small models, whose answers tell which file gave them."""

import io
import os

import numpy as np
import onnx

from dinfer.ir.graph import TensorInfo
from tests.support.models import onnx_model, tflite_file, tflite_graph, tflite_layer

WIDTH = 2048  # so that the weight is too large to travel inside its graph


def scaler(factor):
    """The bytes of a model that multiplies each row of `x` by `factor`."""
    text = f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ y = Mul(x, w) }}"
    return onnx_model(text, w=np.full(WIDTH, factor, np.float32)).SerializeToString()


def scaler_with_external_data(path, factor, location):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.load_from_string(scaler(factor)), path, save_as_external_data=True, location=location)


def counter(folder, start):
    """The bytes of a model that adds `x` to a variable, and gives the sum."""
    handle = TensorInfo("v", None, (), details={"type": 13})
    variable = tflite_layer("VAR_HANDLE", "", "v", "VarHandleOptions", container=b"", shared_name=b"sum")
    first = [variable, tflite_layer("ASSIGN_VARIABLE", "v start", "")]
    setup = tflite_graph("", "", first, {"v": handle}, start=np.float32([start]))
    layers = [
        tflite_layer("CALL_ONCE", "", "", "CallOnceOptions", init_subgraph_index=setup),
        variable,
        tflite_layer("READ_VARIABLE", "v", "old"),
        tflite_layer("ADD", "old x", "y", "AddOptions"),
        tflite_layer("ASSIGN_VARIABLE", "v y", ""),
    ]
    tensors = {"v": handle, **dict.fromkeys(["x", "old", "y"], (1,))}
    return tflite_file(folder, tflite_graph("x", "y", layers, tensors)).read_bytes()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def put(folder, files):
    """Each file is text or bytes, and appears whole."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        hidden = path.with_name(".coming")
        hidden.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(hidden, path)
    return folder


def rows(count=1, value=1):
    return {"x": np.full((count, WIDTH), value, np.float32)}
