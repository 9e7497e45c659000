"""Whole models through `dinfer.load`: published ones, and what onnxruntime's quantizer writes."""

import onnx
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

import dinfer
from tests.support import corpus
from tests.support.engines import assert_close
from tests.workers.backends.reference.onnx.models import judge, parse

VISION = """g (float[1,3,8,8] x) => (float[1,5] y) <bool[1,1,1,4] mask = {1, 0, 0, 1}> {
    conv = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
    leaky = LeakyRelu<alpha = 0.1>(conv)
    gate = Sigmoid(conv)
    gated = Mul(leaky, gate)
    sum = Add(gated, conv)
    joined = Concat<axis = 1>(sum, gate)
    mean = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
    peak = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
    picked = Where(mask, mean, peak)
    pooled = GlobalAveragePool(picked)
    flat = Flatten(pooled)
    hidden = Gemm<transB = 1>(flat, dense, bias)
    logits = MatMul(hidden, head)
    y = Softmax(logits)
}"""
VISION_WEIGHTS = {"filters": (4, 3, 3, 3), "bias": (4,), "dense": (4, 8), "head": (4, 5)}
SPEECH = """g (float[6,4,2] x) => (float[6,2,2,5] y) {
    conv = Conv(x, filters)
    steps = Transpose<perm = [0, 2, 1]>(conv)
    states = LSTM<hidden_size = 4, direction = "bidirectional">(steps, forward, recurrent, bias)
    y = MatMul(states, head)
}"""
SPEECH_WEIGHTS = {
    "filters": (3, 4, 1),
    "forward": (2, 16, 3),
    "recurrent": (2, 16, 4),
    "bias": (2, 32),
    "head": (4, 5),
}


class Samples(CalibrationDataReader):
    def __init__(self, arrays):
        self._feeds = ({"x": array} for array in arrays)

    def get_next(self):
        return next(self._feeds, None)


@pytest.fixture
def weighted(save, floats):
    def weighted(text, shapes):
        model = parse(text)
        del model.opset_import[1:]
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(floats(*shape) / 2, name) for name, shape in shapes.items()
        )
        return save(model)

    return weighted


def compare(path, make_inputs):
    """Gives the operators that ran."""
    with dinfer.load(path, backends=["reference"]) as model:
        inputs = make_inputs(model.inputs)
        assert {partition.backend for partition in model.plan.partitions} == {"reference"}
        assert_close(model.run(inputs), judge(path, inputs))
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("name", corpus.names(".onnx"))
def test_published_models(name):
    compare(corpus.path(name), lambda infos: corpus.random_inputs(name, infos))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8])
def test_static_quantization(weighted, floats, tmp_path, activations, per_channel):
    path, samples = tmp_path / "quantized.onnx", floats(4, 1, 3, 8, 8)
    quantize_static(
        weighted(VISION, VISION_WEIGHTS),
        path,
        Samples(samples),
        QuantFormat.QOperator,
        per_channel=per_channel,
        activation_type=activations,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    written = (
        "Conv LeakyRelu Sigmoid Mul Add Concat AveragePool Where GlobalAveragePool MatMul Softmax".split()
    )
    with dinfer.load(path, backends=["onnxruntime"]) as model:
        assert_close(model.run({"x": samples[0]}), judge(path, {"x": samples[0]}))
    assert compare(path, lambda _: {"x": samples[0]}) >= {"QGemm", *(f"QLinear{op}" for op in written)}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [QuantType.QUInt8, QuantType.QInt8])
def test_dynamic_quantization(weighted, floats, tmp_path, weights, per_channel):
    path = tmp_path / "quantized.onnx"
    quantize_dynamic(weighted(SPEECH, SPEECH_WEIGHTS), path, per_channel=per_channel, weight_type=weights)
    assert compare(path, lambda _: {"x": floats(6, 4, 2)}) >= {
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "MatMulInteger",
    }
