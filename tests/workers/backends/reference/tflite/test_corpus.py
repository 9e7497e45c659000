"""Every published TFLite model, wholly on the reference backend, against LiteRT's reference kernels."""

import numpy as np
import pytest
from PIL import Image

import dinfer
from dinfer.ir.dialects.files import read_signatures
from tests.support import corpus
from tests.support.engines import assert_close, invoke, litert_interpreter

# LiteRT knows its custom operator only through XNNPACK.
WITHOUT_REFERENCE = "mediapipe_selfie_seg_fp16.tflite"
MODELS = [name for name in corpus.names(".tflite") if name != WITHOUT_REFERENCE]
STATEFUL = [model["name"] for model in corpus.manifest()["models"] if model.get("stateful")] or ["absent"]


def load(name, signature=None):
    model = dinfer.load(corpus.path(name), backends=["reference"], threads=1, signature=signature)
    assert {partition.backend for partition in model.plan.partitions} == {"reference"}
    return model


def share_of_peak(name):
    """The bound for float outputs. Integer ones must be equal."""
    quantization = corpus.entry(name)["quantization"]
    if quantization == "hybrid":
        return 0.024
    # It takes the logarithm of a spectrum, which magnifies the rounding errors of its quiet parts.
    return 1e-3 if name == "basic_pitch_f32.tflite" else 1e-4


def judge(name, signature, graph, inputs):
    interpreter = litert_interpreter(corpus.path(name), reference_kernels=True)
    if not signature:
        return invoke(interpreter, inputs.values())
    feeds = {alias: inputs[tensor] for alias, tensor in graph.input_aliases.items()}
    results = interpreter.get_signature_runner(signature)(**feeds)
    by_tensor = {tensor: results[alias] for alias, tensor in graph.output_aliases.items()}
    return [by_tensor[tensor] for tensor in graph.outputs]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_every_signature(name):
    for signature, graph in read_signatures(corpus.path(name)).items():
        with load(name, signature or None) as model:
            inputs = corpus.random_inputs(name, model.inputs)
            assert_close(model.run(inputs), judge(name, signature, graph, inputs), share_of_peak(name))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_sequence_and_then_a_fresh_request(name):
    interpreter = litert_interpreter(corpus.path(name), reference_kernels=True)
    with load(name) as model:
        requests = [corpus.random_inputs(name, model.inputs, seed) for seed in range(6)]
        expected = [invoke(interpreter, inputs.values()) for inputs in requests]
        for inputs, outputs in zip(requests, expected, strict=True):
            assert_close(model.run(inputs, sequence="talk"), outputs, share_of_peak(name))
        assert_close(model.run(requests[0]), expected[0], share_of_peak(name))


def check_on(name, data):
    interpreter = litert_interpreter(corpus.path(name), reference_kernels=True)
    with load(name) as model:
        data = data.reshape(-1, *model.inputs[0].shape[1:])
        assert_close(model.run({model.inputs[0].name: data}), invoke(interpreter, [data]))


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("arm_ds_cnn_s_int16x8.tflite", "arm_ds_cnn_s_int16x8_input.npy"),
        ("mlperf_kws_int8.tflite", "kws_int8_label6.npy"),
        ("mlperf_resnet8_int8.tflite", "cifar_int8_label0.npy"),
        ("mlperf_vww_int8.tflite", "vww_int8_label1.npy"),
    ],
)
def test_real_input_which_shows_differences_that_noise_hides(name, sample):
    check_on(name, np.load(corpus.sample(sample)))


def test_detections_in_a_photograph():
    photograph = Image.open(corpus.sample("cats_and_dogs.jpg")).convert("RGB").resize((300, 300))
    check_on("ssd_mobilenet_v1_coco_uint8.tflite", np.asarray(photograph))


def test_a_batch_that_the_file_leaves_free():
    check_on(
        "mlperf_resnet8_int8.tflite", np.random.default_rng(0).integers(-128, 128, (3, 32, 32, 3), np.int8)
    )
