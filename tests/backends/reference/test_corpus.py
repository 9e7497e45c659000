"""Published models, wholly on the reference backend, against their own engines."""

import numpy as np
import pytest

from dinfer.dialects.files import read_model
from tests.support import corpus
from tests.support.engines import assert_close, own_engine

TFLITE_MODELS = [
    "deeplabv3_257_f32.tflite",
    "mediapipe_blazeface_fp16.tflite",
    "mediapipe_face_sparse_fp16.tflite",
    "mlperf_kws_int8.tflite",
    "mlperf_resnet8_f32.tflite",
    "mlperf_resnet8_int8.tflite",
    "mlperf_vww_int8.tflite",
    "mobilenet_v1_025_128_uint8.tflite",
    "mobilenet_v1_025_224_f32.tflite",
    "mobilenet_v2_224_int8.tflite",
    "tflm_micro_speech_int8.tflite",
]


def compare(backend, name, make_inputs):
    graph = read_model(corpus.path(name))
    assert backend.support(graph) == {}
    inputs = make_inputs([graph.tensors[tensor] for tensor in graph.inputs])
    expected = own_engine(corpus.path(name), inputs, reference_kernels=True)
    assert_close(backend.compile(graph).run(inputs), expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", TFLITE_MODELS + corpus.names(".onnx"))
def test_random_input(backend, name):
    compare(backend, name, lambda infos: corpus.random_inputs(name, infos))


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("mlperf_kws_int8.tflite", "kws_int8_label6.npy"),
        ("mlperf_resnet8_int8.tflite", "cifar_int8_label0.npy"),
        ("mlperf_vww_int8.tflite", "vww_int8_label1.npy"),
    ],
)
def test_real_input_which_shows_differences_that_noise_hides(backend, name, sample):
    data = np.load(corpus.sample(sample))
    compare(backend, name, lambda infos: {infos[0].name: data.reshape([dim or 1 for dim in infos[0].shape])})


def test_a_batch_that_the_file_leaves_free(backend):
    data = np.random.default_rng(0).integers(-128, 128, (3, 32, 32, 3), np.int8)
    compare(backend, "mlperf_resnet8_int8.tflite", lambda infos: {infos[0].name: data})
