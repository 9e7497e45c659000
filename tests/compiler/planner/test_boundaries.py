"""Faults at boundaries that users of similar systems have hit."""

import numpy as np
import pytest

import dinfer
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer_workers.backends.onnxruntime.backend import OnnxRuntimeBackend
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, own_engine
from tests.support.models import floats, onnx_file, ops_of, tflite_file, tflite_graph, tflite_layer


def check_at_every_cut(path, *requests, **settings):
    """Gives the plan with the most cuts."""
    for stages in range(1, 9):
        with dinfer.load(path, stages=stages, keep_slivers=True, **settings) as model:
            for inputs in requests:
                assert_close(model.run(inputs), own_engine(path, inputs))
            assert not model.degraded
    return model.plan


def test_a_tensor_that_is_an_output_and_is_consumed_later(tmp_path):
    text = """(float[4] x) => (float[4] y, float[4] a, float[4] b) {
        a = Exp(x) b = Neg(a) c = Sin(b) y = Add(c, a) }"""
    assert len(check_at_every_cut(onnx_file(tmp_path, text), {"x": floats(4)}).partitions) == 4


def test_one_split_output_on_both_sides_of_a_boundary(tmp_path):
    text = "(float[4] x) => (float[2] y) { a, b = Split<num_outputs = 2>(x) c = Mul(a, b) y = Add(c, a) }"
    path = onnx_file(tmp_path, text)
    check_at_every_cut(path, {"x": floats(4)})
    assert "a" in check_at_every_cut(path, {"x": floats(4)}, backends="mock,onnxruntime").typical_bytes


def test_the_same_tensor_twice_into_one_layer_is_copied_once(tmp_path):
    path = onnx_file(tmp_path, "(float[4] x) => (float[4] y) { a = Exp(x) y = Add(a, a) }")
    assert ops_of(check_at_every_cut(path, {"x": floats(4)}).partitions[1].layers) == ["MemCopy", "Add"]


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
def test_a_scalar_stays_a_scalar(tmp_path, dialect):
    if dialect == "onnx":
        path = onnx_file(tmp_path, "(float x) => (float y) { a = Exp(x) b = Add(a, x) y = Neg(b) }")
    else:
        layers = [
            tflite_layer("EXP", "x", "a"),
            tflite_layer("ADD", "a x", "b"),
            tflite_layer("NEG", "b", "y"),
        ]
        path = tflite_file(tmp_path, tflite_graph("x", "y", layers, dict.fromkeys("xaby", ())))
    engine = "onnxruntime" if dialect == "onnx" else "litert"
    with dinfer.load(path, backends=["mock", engine], stages=3, keep_slivers=True) as model:
        answer = model.run({"x": floats()})["y"]
    assert (type(answer), answer.shape) == (np.ndarray, ())
    assert answer == pytest.approx(-(np.exp(floats()) + floats()))


def test_convolution_here_resize_there_and_a_skip_edge(tmp_path):
    text = """(float[1, 2, 8, 8] x) => (float[1, 4, 8, 8] y) {
        skip = Conv(x, w) small = Conv<strides = [2, 2]>(skip, w)
        large = Resize<mode = "linear">(small, , scales) y = Concat<axis = 1>(large, skip) }"""
    path = onnx_file(tmp_path, text, w=floats(2, 2, 1, 1), scales=np.float32([1, 1, 2, 2]))
    settings = {"backends": "mock,onnxruntime", "options": {"mock.ops": "Conv,Concat"}}
    check_at_every_cut(path, {"x": floats(1, 2, 8, 8)}, **settings)
    with dinfer.load(path, keep_slivers=True, **settings) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["mock", "onnxruntime", "mock"]


def test_convolutions_go_to_a_backend_that_refuses_the_dequantize_of_their_weights():
    name = "mediapipe_blazeface_fp16.tflite"
    with dinfer.load(corpus.path(name), backends="mock,litert", keep_slivers=True) as model:
        homes = {
            (x.op_type, partition.backend) for partition in model.plan.partitions for x in partition.layers
        }
        assert ("CONV_2D", "mock") in homes
        assert not {("CONV_2D", "litert"), ("DEQUANTIZE", "mock")} & homes
        assert "DEQUANTIZE" not in ops_of(
            model.plan.graph.producers[name] for name in model.plan.typical_bytes
        )
        inputs = corpus.random_inputs(name, model.inputs)
        assert_close(model.run(inputs), own_engine(corpus.path(name), inputs))


def test_twenty_alternating_layers_side_by_side_make_two_partitions(tmp_path):
    layers = " ".join(f"n{n} = Pow(x, c{n}) y{n} = Add(n{n}, x)" for n in range(10))
    outputs = ", ".join(f"float[2] y{n}" for n in range(10))
    powers = {f"c{n}": np.float32(n + 2) for n in range(10)}
    path = onnx_file(tmp_path, f"(float[2] x) => ({outputs}) {{ {layers} }}", **powers)
    with dinfer.load(path, backends="mock,onnxruntime", keep_slivers=True) as model:
        assert len(model.plan.partitions) == 2
        assert_close(model.run({"x": floats(2)}), own_engine(path, {"x": floats(2)}))


def test_twenty_alternating_layers_in_a_chain_need_only_two_workers(tmp_path):
    layers = " ".join(f"n{n} = Sin(x{n}) x{n + 1} = Add(n{n}, n{n})" for n in range(10))
    path = onnx_file(tmp_path, f"(float[2] x0) => (float[2] x10) {{ {layers} }}")
    with dinfer.load(path, backends="mock,onnxruntime", keep_slivers=True) as model:
        assert len(model.plan.stages) == 2
        assert_close(model.run({"x0": floats(2)}), own_engine(path, {"x0": floats(2)}))


@pytest.mark.parametrize("backends", ["litert", "reference", "mock,litert"])
def test_a_long_skip_edge_through_a_reshape_is_not_overwritten(tmp_path, backends):
    layers = [tflite_layer("TANH", "x", "t0"), tflite_layer("RESHAPE", "t0 flat", "view")]
    layers += [tflite_layer("ADD", f"t{n} x", f"t{n + 1}", "AddOptions") for n in range(5)]
    layers += [tflite_layer("RESHAPE", "t5 flat", "end"), tflite_layer("SUB", "end view", "y", "SubOptions")]
    shapes = dict.fromkeys(["x", *(f"t{n}" for n in range(6))], (2, 3)) | dict.fromkeys(
        ["view", "end", "y"], (6,)
    )
    path = tflite_file(tmp_path, tflite_graph("x", "y", layers, shapes, flat=np.int32([6])))
    check_at_every_cut(path, {"x": floats(2, 3)}, {"x": floats(2, 3, seed=1)}, backends=backends)


def test_changing_batch_and_length_through_shape_pack_and_reshape(tmp_path):
    def integers(name, shape):
        return TensorInfo(name, np.dtype("int32"), shape)

    layers = [
        tflite_layer("TANH", "x", "t"),
        tflite_layer("SHAPE", "t", "shape", "ShapeOptions", out_type=2),
        tflite_layer("UNPACK", "shape", "batch length", "UnpackOptions", num=2),
        tflite_layer("PACK", "length batch", "swapped", "PackOptions", values_count=2),
        tflite_layer("RESHAPE", "t swapped", "r"),
        tflite_layer("NEG", "r", "y"),
    ]
    tensors = dict.fromkeys("xtry", (None, None)) | {
        name: integers(name, (2,)) for name in ("shape", "swapped")
    }
    tensors |= {name: integers(name, ()) for name in ("batch", "length")}
    path = tflite_file(tmp_path, tflite_graph("x", "y", layers, tensors))
    requests = [{"x": floats(*shape)} for shape in ((1, 1), (2, 5), (7, 3), (2, 5))]
    assert len(check_at_every_cut(path, *requests).partitions) == 6


@pytest.mark.parametrize("backends", ["litert", "mock,reference"])
def test_a_grouped_convolution_whose_bias_scale_is_not_the_product(tmp_path, backends):
    def quantized(name, dtype, shape, scale):
        return TensorInfo(name, np.dtype(dtype), shape, Quantization((scale,), (0,)))

    rng = np.random.default_rng(0)
    strides = {"stride_w": 1, "stride_h": 1, "padding": 1}
    layers = [
        tflite_layer("CONV_2D", "x w b", "c", "Conv2DOptions", **strides),
        tflite_layer("RESHAPE", "c s", "y"),
    ]
    tensors = [
        quantized("x", "int8", (1, 3, 3, 4), 0.5),
        quantized("w", "int8", (6, 1, 1, 2), 0.25),
        quantized("b", "int32", (6,), 0.1251),
        quantized("c", "int8", (1, 3, 3, 6), 16.0),
        quantized("y", "int8", (54,), 16.0),
    ]
    constants = {"w": rng.integers(-99, 99, (6, 1, 1, 2), np.int8), "b": np.arange(6, dtype=np.int32) * 500}
    graph = tflite_graph("x", "y", layers, {t.name: t for t in tensors}, s=np.int32([54]), **constants)
    path, inputs = tflite_file(tmp_path, graph), {"x": rng.integers(-99, 99, (1, 3, 3, 4), np.int8)}
    with dinfer.load(path, backends=backends, stages=2, keep_slivers=True) as model:
        assert_identical(model.run(inputs), own_engine(path, inputs, reference_kernels=backends != "litert"))


@pytest.mark.parametrize(
    "layer",
    [
        "Resize(x, , scales)",
        "MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 0, 0], ceil_mode = 1>(odd)",
        "MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(odd)",
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2], output_padding = [1, 1]>(odd, w)',
        "Slice(odd, last, end, last, last)",
    ],
)
def test_a_size_that_shape_inference_gets_wrong_does_not_bind(tmp_path, layer):
    text = f"""(float[1, 1, 300, 10] x, float[1, 1, 5, 5] odd) => (float[?, ?, ?, ?] y) {{
        a = {layer} b = Neg(a) s = Shape(b) c = Reshape(b, s) y = Abs(c) }}"""
    constants = {"scales": np.float32([1, 1, 0.7, 1]), "w": floats(1, 1, 3, 3)}
    constants |= {"last": np.int64([-1]), "end": np.int64([2**63 - 1])}
    path = onnx_file(tmp_path, text, opset=17, **constants)
    plain = text.replace("s = Shape(b) c = Reshape(b, s)", "c = Neg(b)")
    inputs = {"x": floats(1, 1, 300, 10), "odd": floats(1, 1, 5, 5)}
    plain_path = onnx_file(tmp_path, plain, opset=17, name="plain", **constants)
    check_at_every_cut(plain_path, inputs)
    with dinfer.load(path, stages=5) as model:  # whole, onnxruntime itself folds that Shape wrongly
        assert_close(model.run(inputs), own_engine(plain_path, inputs))


SCAN = """Scan<num_scan_inputs = 1, body = b (float[] sum, float[] row) => (float[] next, float[] seen) {
    next = Add(sum, row) seen = Neg(next) }>"""


@pytest.mark.parametrize(
    "layers",
    [
        "s = Shape(x) c = Conv(x, w) y = Resize(c, , , s)",
        "s = Shape<start = 2>(x) c = Conv(x, w) y = Resize<axes = [2, 3]>(c, , , s)",
        "s = Shape(x) n = Slice(s, zero, two) t = Concat<axis = 0>(n, large) y = Resize(x, , , t)",
        # Only the engine knows the ranks that follow its own operators.
        "g = com.microsoft.Gelu(x) s = Shape(g) c = Conv(x, w) y = Resize(c, , , s)",
        "g = com.microsoft.Gelu(x) s = Shape(g) c = Conv(g, w) y = Resize(c, , , s)",
        f"g = com.microsoft.Gelu(x) m = ReduceMax<keepdims = 0>(g, zero) z, y = {SCAN}(m, g)",
    ],
)
def test_a_boundary_loses_no_shape_that_the_engine_needs(tmp_path, layers):
    constants = {
        "w": floats(2, 2, 3, 3),
        "zero": np.int64([0]),
        "two": np.int64([2]),
        "large": np.int64([9, 9]),
    }
    path = onnx_file(tmp_path, f"(float[N, 2, H, W] x) => (float[] y) {{ {layers} }}", **constants)
    plan = check_at_every_cut(path, {"x": floats(1, 2, 5, 6)}, {"x": floats(2, 2, 4, 4)})
    assert {partition.backend for partition in plan.partitions} == {"onnxruntime"}
    assert len(plan.partitions) == len(plan.graph.layers)


def test_a_size_that_turns_out_wrong_at_a_boundary_does_not_bind(tmp_path):
    path = onnx_file(tmp_path, "(float[3] x) => (float[] y) { a = Neg(x) y = Abs(a) }")
    with dinfer.load(path, stages=2) as model:
        workload = OnnxRuntimeBackend().compile(model.plan.partitions[1].subgraph)
    for shape in ((3,), (4,), (2, 2), (3,)):
        np.testing.assert_array_equal(workload.run({"a": floats(*shape)})["y"], abs(floats(*shape)))


def test_placeholder_shapes_in_a_tflite_file_are_not_believed(tmp_path):
    layers = [
        tflite_layer("GREATER", "x zero", "positive"),
        tflite_layer("WHERE", "positive", "places"),
        tflite_layer("RESHAPE", "places row", "turned"),
        tflite_layer("CAST", "turned", "y"),
    ]
    tensors = {name: TensorInfo(name, np.dtype("int64"), (1, 1)) for name in ("places", "turned")}
    tensors |= {"x": (4,), "positive": TensorInfo("positive", np.dtype(bool), (4,)), "y": (1, 1)}
    graph = tflite_graph("x", "y", layers, tensors, zero=np.float32(0), row=np.int32([1, -1]))
    check_at_every_cut(tflite_file(tmp_path, graph), {"x": np.float32([1, -1, 2, 3])})


def test_a_tflite_file_with_no_inner_shapes_can_be_cut(tmp_path):
    layers = [
        tflite_layer("FULLY_CONNECTED", "x w", "f", "FullyConnectedOptions"),
        tflite_layer("RESHAPE", "f square", "r"),
        tflite_layer("ABS", "r", "y"),
    ]
    tensors = {"x": (1, 3), **dict.fromkeys("fry", ())}
    graph = tflite_graph("x", "y", layers, tensors, w=floats(4, 3), square=np.int32([2, 2]))
    check_at_every_cut(tflite_file(tmp_path, graph), {"x": floats(1, 3)})
