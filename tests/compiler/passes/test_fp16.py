import numpy as np
import pytest

import dinfer
from tests.compiler.passes.cases import conv, inputs_for, onnx_case, op, tflite_case
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, own_engine
from tests.support.models import floats, ops_of

# A float16 has 11 significant bits, and these models round a handful of times.
SHARE_OF_PEAK = 5 * 2**-11


def reduced(path, **options):
    inputs = inputs_for(path)
    with dinfer.load(path, fp16=True, **options) as model:
        assert_close(model.run(inputs), own_engine(path, inputs), SHARE_OF_PEAK)
        return model.plan.graph


def in_half(graph):
    halves = [x for x in graph.layers if graph.tensors[x.outputs[0]].dtype == np.float16]
    return " ".join(op_type for op_type in ops_of(halves) if op_type != "Cast")


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_onnx_products_and_what_follows_them_compute_in_float16(tmp_path, backend):
    layers = "a = MatMul(x, w) b = Add(a, bias) c = Relu(b) d = Gemm(c, w) y = Softmax(d)"
    path = onnx_case(tmp_path, "float[N, 8] x", layers, "y c", w=floats(8, 8) / 8, bias=floats(8))
    graph = reduced(path, backends=backend, stages=2)
    assert " ".join(ops_of(graph.layers)) == "Cast MatMul Add Relu Cast Gemm Cast Softmax"
    assert in_half(graph) == "MatMul Add Relu Gemm"
    assert {graph.tensors[name].dtype.name for name in graph.constants} == {"float16"}


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("y = MatMul(x, huge)", ""),
        ("y = MatMul(x, tiny)", ""),
        ("a = MatMul(x, w) y = Mul(a, huge)", "MatMul"),
        ("a = MatMul(x, w) m = Mul(x, huge) y = Add(a, m)", "MatMul"),  # as with an attention mask
        ("d = DequantizeLinear(packed, scale) y = MatMul(x, d)", ""),
    ],
)
def test_onnx_keeps_float32_where_float16_would_not_do(tmp_path, layers, expected):
    constants = {"w": floats(8, 8), "huge": floats(8, 8) * 1e6, "tiny": floats(8, 8) * 1e-7}
    constants |= {"packed": np.ones((8, 8), np.int8), "scale": np.float32(0.5)}
    assert in_half(reduced(onnx_case(tmp_path, "float[8, 8] x", layers, **constants))) == expected


@pytest.mark.parametrize("backend", ["litert", "reference"])
def test_tflite_stores_weights_as_float16(tmp_path, backend):
    layers = [conv("a = CONV_2D x w b"), conv("c = CONV_2D a w b"), op("y = MUL c k")]
    constants = {"w": floats(2, 3, 3, 2), "b": floats(2), "k": floats(2)}
    graph = reduced(tflite_case(tmp_path, {"x": (1, 7, 7, 2)}, layers, **constants), backends=backend)
    assert " ".join(ops_of(graph.layers)) == "DEQUANTIZE DEQUANTIZE CONV_2D CONV_2D MUL"
    dtypes = {name: graph.tensors[name].dtype.name for name in graph.constants}
    assert dtypes == {"w/fp16": "float16", "b/fp16": "float16", "k": "float32"}


@pytest.mark.parametrize("name", ["mlperf_anomaly_hybrid.tflite", "mlperf_kws_int8.tflite"])
def test_quantized_models_are_left_alone(name):
    with dinfer.load(corpus.path(name), fp16=True, threads=1) as model:
        inputs = corpus.random_inputs(name, model.inputs)
        assert_identical(model.run(inputs), own_engine(corpus.path(name), inputs))


@pytest.mark.parametrize("name", ["mlperf_resnet8_f32.tflite", "mnist_opset8.onnx"])
def test_a_published_model_halves_its_weights_and_keeps_its_answer(name):
    path = corpus.path(name)
    with dinfer.load(path) as whole, dinfer.load(path, fp16=True) as half:
        before, after = (sum(w.length for w in model.plan.graph.weights()) for model in (whole, half))
        assert after < 0.51 * before
        assert (half.inputs, half.outputs) == (whole.inputs, whole.outputs)
        inputs = corpus.random_inputs(name, half.inputs)
        assert_close(half.run(inputs), own_engine(path, inputs), SHARE_OF_PEAK)
