"""Every datatype at rank 0, empty and not contiguous: as an input, a boundary and an output."""

import json
import urllib.request

import numpy as np
import pytest
from onnx import TensorProto, helper

import dinfer
from dinfer.backend.discovery import compile_on, discovered
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import STRING, TensorInfo
from tests.support import cuda
from tests.support.engines import assert_identical
from tests.support.models import onnx_file, tflite_file, tflite_graph, tflite_layer
from tests.support.tosa import tosa_python

NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
DTYPES = [*map(np.dtype, NUMBERS), STRING]
TEXTS = [b"hello", b"", b"\0", "zürich\0\0".encode(), b"a" * 20_000]
# Those that each must not refuse. The rest may, and must be right if they do not.
NARROW = "bool int8 int16 int32 uint8 float32".split()
TAKEN = {"openvino": NARROW, "tosa": NARROW}


def filled(dtype, shape, seed=0):
    """A view with a gap between its elements, where it has several."""
    size = int(np.prod(shape))
    if dtype == STRING:
        values = np.array([TEXTS[(seed + place) % len(TEXTS)] for place in range(2 * size)], object)
    else:
        values = (np.arange(2 * size) // 2 * 3 + seed + 1) % (2 if dtype == np.bool_ else 100)
    return values.astype(dtype)[::2].reshape(shape[::-1]).T


def two_reshapes(folder, dialect, dtypes, shape):
    """For each type, `in<type>` is reshaped to the shape that it has, as `a<type>` and then `out<type>`."""
    steps = [
        (f"{a}{dtype}", f"{b}{dtype}", dtype) for a, b in (("in", "a"), ("a", "out")) for dtype in dtypes
    ]
    if dialect == "tflite":
        tensors = {name: TensorInfo(name, dtype, shape) for *names, dtype in steps for name in names}
        layers = [tflite_layer("RESHAPE", f"{source} shape", result) for source, result, _ in steps]
        ends = (" ".join(f"{end}{dtype}" for dtype in dtypes) for end in ("in", "out"))
        return tflite_file(folder, tflite_graph(*ends, layers, tensors, shape=np.int32(shape)))
    types = [TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower() for dtype in dtypes]
    ends = (
        ", ".join(f"{kind}{list(shape) or ''} {end}{x}" for kind, x in zip(types, dtypes, strict=True))
        for end in ("in", "out")
    )
    layers = " ".join(f"{result} = Reshape<allowzero = 1>({source}, shape)" for source, result, _ in steps)
    return onnx_file(folder, f"({next(ends)}) => ({next(ends)}) {{ {layers} }}", shape=np.int64(shape))


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)], ids=str)
@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
@pytest.mark.parametrize("name", ["onnxruntime", "cuda", "litert", "openvino", "tosa", "reference", "mock"])
def test_on_each_backend(tmp_path, name, dialect, shape):
    if name == "tosa":
        tosa_python()
    options = {"cuda": cuda.OPTIONS, "mock": {"ops": "all"}}.get(name, {})
    backend, taken = discovered(BackendChoice(name, name, options).create()), set()
    for dtype in DTYPES:
        graph = read_model(two_reshapes(tmp_path, dialect, [dtype], shape))
        if backend.support(graph):
            continue
        taken.add(dtype.name)
        workload = compile_on(backend, graph)
        for seed in range(len(TEXTS) if dtype == STRING else 2):
            (value := filled(dtype, shape, seed)).flags.writeable = False
            assert_identical(dict(workload.run({f"in{dtype}": value})), [value])
    if (name, dialect) != ("litert", "onnx") and (name, shape) != ("tosa", (2, 0)):
        assert taken >= set(TAKEN.get(name, NUMBERS))


def across_a_boundary(dialect, first):
    """Settings that put the first reshapes on the format's own engine, or else the second ones."""
    engine = "litert" if dialect == "tflite" else "onnxruntime"
    pins = dict(zip(["a*", "out*"], [engine, "reference"][:: 1 if first else -1], strict=True))
    return {"pins": pins, "optimize": False, "keep_slivers": True, "fallback": False}


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)], ids=str)
@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
@pytest.mark.parametrize("engine_first", [True, False])
def test_across_a_boundary(tmp_path, dialect, shape, engine_first):
    path = two_reshapes(tmp_path, dialect, DTYPES, shape)
    with dinfer.load(path, **across_a_boundary(dialect, engine_first)) as model:
        assert len(model.plan.partitions) == 2
        for seed in range(len(TEXTS)):
            inputs = {f"in{dtype}": filled(dtype, shape, seed) for dtype in DTYPES}
            assert_identical(model.run(inputs), list(inputs.values()))


def test_through_workers_by_grpc_and_rest(ray_address, tmp_path):
    shapes = {"scalar": (), "empty": (2, 0), "matrix": (2, 3)}
    for name, shape in shapes.items():
        (folder := tmp_path / name / "1").mkdir(parents=True)
        two_reshapes(folder, "tflite", DTYPES, shape)
        (folder.parent / "dinfer.yaml").write_text(json.dumps(across_a_boundary("tflite", name != "empty")))
    with dinfer.serve(tmp_path, replicas=1) as server, dinfer.Client(server.address) as client:
        for name, shape in shapes.items():
            assert len(server.plans[name].partitions) == 2
            for seed in range(len(TEXTS)):
                inputs = {f"in{dtype}": filled(dtype, shape, seed) for dtype in DTYPES}
                assert_identical(client.infer(name, inputs), list(inputs.values()))
                assert_identical(by_rest(server, name, inputs), list(inputs.values()))


def by_rest(server, model, inputs):
    def entry(name, value):
        datatype = {"b": "BOOL", "O": "BYTES", "f": f"FP{8 * value.itemsize}"}.get(value.dtype.kind)
        data = [x.decode() if isinstance(x, bytes) else x for x in value.ravel().tolist()]
        return {
            "name": name,
            "datatype": datatype or value.dtype.name.upper(),
            "shape": value.shape,
            "data": data,
        }

    body = json.dumps({"inputs": [entry(*item) for item in inputs.items()]}).encode()
    with urllib.request.urlopen(f"http://{server.http_address}/v2/models/{model}/infer", body) as reply:
        outputs = json.load(reply)["outputs"]
    return [
        np.array([x.encode() if isinstance(x, str) else x for x in y["data"]], dtype).reshape(y["shape"])
        for y, dtype in zip(outputs, DTYPES, strict=True)
    ]


@pytest.mark.parametrize("op", ["RESHAPE", "TILE"])
def test_no_strings_after_some_are_not_those_of_the_last_request(tmp_path, op):
    tensors = {name: TensorInfo(name, STRING, (None, None)) for name in "xy"}
    tensors["operand"] = TensorInfo("operand", np.dtype("int32"), (2,))
    layer = tflite_layer(op, "x operand", "y")
    path = tflite_file(tmp_path, tflite_graph("x operand", "y", [layer], tensors))
    with dinfer.load(path, backends="litert") as model:
        for shape in ((2, 0), (2, 3), (2, 0), (2, 1)):
            operand = shape if op == "RESHAPE" else (1, 1)
            assert_identical(
                model.run({"x": filled(STRING, shape), "operand": operand}), [filled(STRING, shape)]
            )
