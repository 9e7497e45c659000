"""Published TFLite models on onnxruntime."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import dinfer
from dinfer.compiler.lowering import lower
from dinfer.ir.dialects.files import read_model
from tests.compiler.lowering.tflite_to_onnx.judging import BACKEND, HYBRID_SHARE, assert_agrees, assert_valid
from tests.runtime import test_known_answers as known
from tests.support import corpus
from tests.support.engines import assert_close, invoke, litert_interpreter
from tests.support.models import ops_of

MODELS = corpus.names(".tflite")
KINDS = {model["name"]: model["quantization"] for model in corpus.manifest()["models"]}
INTEGER = [name for name in MODELS if "int" in KINDS.get(name, "int")]
FLOAT = [name for name in MODELS if "int" not in KINDS.get(name, "")]
FALLING_BACK = {
    "arm_ds_cnn_s_int16x8.tflite": "quantized as int16",
    "tflm_keyword_svdf_int8.tflite": "no rule lowers SVDF",
    "tflm_mnist_lstm_int8.tflite": "its integer form rounds",
}
# One for the image, and one for each result of a convolution that the model reshapes or gives out. With a
# single channel or a single place, a transpose is a reshape.
TRANSPOSES = {
    "deeplabv3_257_f32.tflite": 2,
    "mediapipe_blazeface_fp16.tflite": 5,
    "mediapipe_selfie_seg_fp16.tflite": 1,
    "mlperf_kws_int8.tflite": 0,
    "mlperf_resnet8_int8.tflite": 1,
    "mobilenet_v2_224_int8.tflite": 1,
}
MOST_LAYERS = 200  # beyond which an unrolled LSTM only repeats itself


@pytest.fixture(scope="module")
def load():
    models = []

    @cache
    def load(name):
        backends = ["onnxruntime", "litert"]
        models.append(
            dinfer.load(corpus.path(name), backends=backends, threads=1, fallback=False, keep_slivers=True)
        )
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.mark.parametrize("name", MODELS)
def test_where_it_runs(load, name):
    plan = load(name).plan
    assert "onnxruntime" in {partition.backend for partition in plan.partitions}
    reasons = " ".join(refusals["onnxruntime"] for refusals in plan.refusals.values())
    assert FALLING_BACK[name] in reasons if name in FALLING_BACK else not reasons


@pytest.mark.parametrize(
    "answer",
    [answer for answer in known.ANSWERS if not answer["model"].endswith(".onnx")],
    ids=lambda answer: f"{answer['model']} {answer['sample']}",
)
def test_known_answer(load, answer):
    known.test_known_answer(load, answer)


@pytest.mark.parametrize("name", FLOAT)
def test_float_answers_over_a_sequence(load, name):
    """LiteRT's default kernels judge, since its reference ones take seconds and lack MediaPipe's operator."""
    model, interpreter = load(name), litert_interpreter(corpus.path(name))
    share = HYBRID_SHARE if KINDS[name] == "hybrid" else 1e-3 if "basic_pitch" in name else 1e-4
    for seed in range(3 if corpus.entry(name)["stateful"] else 1):
        inputs = corpus.random_inputs(name, model.inputs, seed)
        assert_close(model.run(inputs, sequence="talk"), invoke(interpreter, inputs.values()), share)


@pytest.mark.parametrize("name", INTEGER)
def test_each_layer_of_an_integer_model_is_within_a_step(name):
    """No small bound holds for the whole, so each layer gets the operands that it has in LiteRT."""
    graph = read_model(corpus.path(name))
    interpreter = Interpreter(
        str(corpus.path(name)),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    invoke(interpreter, corpus.random_inputs(name, map(graph.tensors.get, graph.inputs)).values())
    indices = {x["name"] or f"tensor_{x['index']}": x["index"] for x in interpreter.get_tensor_details()}
    indices.update(zip(graph.inputs, (x["index"] for x in interpreter.get_input_details()), strict=True))
    indices.update(zip(graph.outputs, (x["index"] for x in interpreter.get_output_details()), strict=True))

    refused = BACKEND.support(graph.with_layers(graph.layers[:MOST_LAYERS]))
    layers = [
        x for x in graph.layers[:MOST_LAYERS] if x.name not in refused and indices.keys() >= {*x.writes}
    ]
    results = {f"{tensor}/ours": tensor for layer in layers for tensor in layer.writes}
    tensors = {tensor: replace(graph.tensors[theirs], name=tensor) for tensor, theirs in results.items()}
    apart = replace(graph, tensors={**graph.tensors, **tensors}).subgraph(
        [replace(layer, outputs=tuple(f"{tensor}/ours" for tensor in layer.outputs)) for layer in layers],
        results,
    )
    theirs = {x: np.asarray(interpreter.get_tensor(indices[x])) for x in (*apart.inputs, *results.values())}
    ours = BACKEND.compile(apart).run({tensor: theirs[tensor] for tensor in apart.inputs})
    assert ours
    assert_agrees(apart, ours.values(), map(theirs.get, results.values()))


@pytest.mark.parametrize("name", FALLING_BACK)
def test_a_model_that_falls_back_agrees(load, name):
    model, interpreter = load(name), litert_interpreter(corpus.path(name))
    for seed in range(3):
        inputs = corpus.random_inputs(name, model.inputs, seed)
        (ours,), (theirs,) = model.run(inputs, sequence="talk").values(), invoke(interpreter, inputs.values())
        assert ours.argmax() == theirs.argmax()


@pytest.mark.parametrize(("name", "count"), TRANSPOSES.items())
def test_only_the_transposes_at_the_edges_remain(name, count):
    lowered = lower(read_model(corpus.path(name)), "onnx")
    assert ops_of(lowered.layers).count("Transpose") == count
    assert_valid(lowered)
