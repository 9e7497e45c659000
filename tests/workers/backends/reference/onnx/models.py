"""ONNX models made up on the spot."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tests.support.engines import own_engine


def judge(path, feeds):
    """onnxruntime's outputs. With int8 activations, only its default precision runs, and is exact."""
    try:
        return own_engine(path, feeds)
    except NoKernel:
        return onnxruntime.InferenceSession(path).run(None, feeds)


def parse(text, opset=17):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]> {text}'
    )


def single(op, operands, opset=17, outputs=1, variables=1, **attributes):
    """A model of one node, and its feeds. The first `variables` operands are inputs; None leaves one out."""
    domain, _, op_type = op.rpartition(":")
    names = [f"in{place}" if value is not None else "" for place, value in enumerate(operands)]
    arrays = {name: np.asarray(value) for name, value in zip(names, operands, strict=True) if name}
    feeds = {name: arrays[name] for name in names[:variables] if name}
    results = [f"out{place}" for place in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "layer", domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(value, name) for name, value in arrays.items() if name not in feeds],
    )
    imports = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feeds


def random_window(rng, size, dilated=True):
    rank, auto_pad = len(size), rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    attributes = {"auto_pad": str(auto_pad), "strides": rng.integers(1, 3, rank).tolist()}
    if auto_pad == "NOTSET":
        attributes["pads"] = rng.integers(0, size * 2).tolist()
        if dilated:
            attributes["dilations"] = rng.integers(1, 3, rank).tolist()
    return attributes
