"""Published TFLite models. `scripts/verify_tosa.py` runs all of them, layer by layer."""

import numpy as np
import pytest

from dinfer.ir.dialects.files import read_model
from tests.support import corpus, tosa
from tests.support.command import command
from tests.support.engines import assert_close, own_engine

STATELESS = [
    name for name in corpus.names(".tflite") if name == "absent" or not corpus.entry(name)["stateful"]
]
LEFT_OVER = {
    "arm_kws_lstm_s_int8.tflite": {"FILL"},
    "basic_pitch_f32.tflite": {"RESHAPE"},
    "keras_ocr_bilstm_while_hybrid.tflite": {"FILL", "REDUCE_PROD", "RESHAPE", "WHILE"},
    "litert_nested_while_f32.tflite": {"WHILE"},
    "mediapipe_selfie_seg_fp16.tflite": {"CUSTOM:Convolution2DTransposeBias"},
    "ssd_mobilenet_v1_coco_uint8.tflite": {"CUSTOM:TFLite_Detection_PostProcess"},
}


@pytest.mark.parametrize("name", STATELESS)
def test_what_is_left_to_other_backends(name):
    graph = read_model(corpus.path(name))
    refused = tosa.refusals(graph)
    assert {layer.op_type for layer in graph.layers if layer.name in refused} == LEFT_OVER.get(name, set())


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("arm_ds_cnn_s_int16x8.tflite", "arm_ds_cnn_s_int16x8_input.npy"),
        ("mlperf_kws_int8.tflite", "kws_int8_label6.npy"),
        ("mlperf_resnet8_int8.tflite", "cifar_int8_label0.npy"),
        ("mlperf_vww_int8.tflite", "vww_int8_label1.npy"),
    ],
)
def test_an_integer_model_on_a_real_input(name, sample):
    graph = read_model(corpus.path(name))
    shape = [dim if isinstance(dim, int) else 1 for dim in graph.tensors[graph.inputs[0]].shape]
    feeds = {graph.inputs[0]: np.load(corpus.sample(sample)).reshape(shape)}
    (actual,), (expected,) = (
        tosa.run(graph, feeds),
        own_engine(corpus.path(name), feeds, reference_kernels=True),
    )
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    "name", ["kv_cache_toy_f32.tflite", "mediapipe_face_sparse_fp16.tflite", "mlperf_resnet8_f32.tflite"]
)
def test_a_float_model(name):
    graph = read_model(corpus.path(name))
    feeds = corpus.random_inputs(name, [graph.tensors[tensor] for tensor in graph.inputs])
    assert_close(tosa.run(graph, feeds), own_engine(corpus.path(name), feeds, reference_kernels=True))


def test_every_layer_of_a_uint8_model_is_within_a_step_on_the_backend():
    tosa.tosa_python()
    report = command(f"verify {corpus.path('mobilenet_v1_025_128_uint8.tflite')} -c tosa --json").json
    assert {(layer["backend"], layer["status"]) for layer in report["layers"]} == {("tosa", "within")}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("arm_ds_cnn_s_int16x8.tflite", "--shape serving_default_input:0=1,490"),
        ("mobilenet_v1_025_128_uint8.tflite", ""),
    ],
)
def test_arm_s_validator_accepts_a_converted_model(name, flags, tmp_path):
    result = command(f"convert {corpus.path(name)} {flags} --out {tmp_path / 'model.tosa'}")
    assert result.status == 0, result.err
    tosa.validate(tmp_path / "model.tosa")


def test_a_free_batch_is_converted_as_one(tmp_path):
    result = command(f"convert {corpus.path('mlperf_vww_int8.tflite')} --out {tmp_path / 'model.tosa'}")
    assert "fixed at [1, 96, 96, 3]" in result.out
    tosa.validate(tmp_path / "model.tosa")
