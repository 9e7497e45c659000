"""The corpus's known answers: what each model's publisher, or the photo itself, says it should give."""

import wave

import numpy as np
import onnx
import pytest
from PIL import Image

import dinfer
from tests.support import corpus

ANSWERS = corpus.manifest()["known_answers"] or [{"model": "absent", "sample": "absent"}]


@pytest.fixture(scope="module", params=[1, 3], ids="{} stages".format)
def load(request):
    models = {}
    yield (
        lambda name: (
            models.get(name) or models.setdefault(name, dinfer.load(corpus.path(name), stages=request.param))
        )
    )
    for model in models.values():
        model.close()


def read_image(path, steps, shape):
    if "grey" in steps:
        return (np.asarray(Image.open(path).convert("L")) / 255).reshape(shape)
    size = shape[2:] if "NCHW" in steps else shape[1:3]
    pixels = np.asarray(Image.open(path).convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR), float)
    scalings = {
        "x/127.5-1": lambda: pixels / 127.5 - 1,
        "(x-127)/128": lambda: (pixels - 127) / 128,
        "ImageNet": lambda: (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
        "x/255": lambda: pixels / 255,
        "uint8": lambda: pixels,
    }
    scaled = next(scale for key, scale in scalings.items() if key in steps)()[None]
    return scaled.transpose(0, 3, 1, 2) if "NCHW" in steps else scaled


def read_array(path):
    return np.load(path) if path.suffix == ".npy" else onnx.numpy_helper.to_array(onnx.load_tensor(path))


def prepare(answer, info):
    path, steps = corpus.sample(answer["sample"]), answer["preprocess"]
    shape = [dim if isinstance(dim, int) else 1 for dim in info.shape]
    if "first 1024" in steps:
        content = path.read_bytes()
        value = np.frombuffer(content.lstrip()[:1024] + content.rstrip()[-1024:], np.uint8)
    else:
        value = read_array(path) if path.suffix in (".npy", ".pb") else read_image(path, steps, shape)
    if "quantize" in steps and info.quantization:
        value = np.clip(
            np.round(value / info.quantization.scales[0]) + info.quantization.zero_points[0], -128, 127
        )
    return value.astype(info.dtype).reshape(shape)


def peak_speech_probability(model, path):
    with wave.open(str(path)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
    sound, state, peak = np.pad(sound, (64, 0)), np.zeros((2, 1, 128), np.float32), 0
    for start in range(0, len(sound) - 576, 512):
        probability, state = model.run(
            {"input": sound[None, start : start + 576], "state": state, "sr": 16000}
        ).values()
        peak = max(peak, probability.item())
    return peak


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: f"{answer['model']} {answer['sample']}")
def test_known_answer(load, answer):
    model = load(answer["model"])
    expected, source = answer["expected"], answer["expected_from"]
    if "speech probability" in source:
        assert peak_speech_probability(model, corpus.sample(answer["sample"])) > 0.9
        return
    outputs = list(model.run({model.inputs[0].name: prepare(answer, model.inputs[0])}).values())
    if "golden output" in source or "zoo golden" in source:
        golden = read_array(corpus.sample(answer["sample"].replace("input", "output")))
        rounding = 1e-4 * np.abs(golden).max() + 1e-6 if golden.dtype.kind == "f" else 0
        np.testing.assert_allclose(outputs[0], golden, rtol=0, atol=rounding)
    elif "share of equal pixels" in source:
        golden = np.asarray(Image.open(corpus.sample("segmentation_golden.png")).convert("L"))
        assert np.mean(outputs[0][0].argmax(-1) * 10 == golden) >= expected
    elif "(class, score" in source:
        # The publisher's resizer differs, which moves the scores and can reorder the boxes.
        classes, scores = outputs[1][0, : len(expected)], outputs[2][0, : len(expected)]
        assert sorted(classes) == sorted(kind for kind, _ in expected)
        np.testing.assert_allclose(scores, [score for _, score in expected], atol=0.1)
    elif "face logit" in source:
        assert outputs[1].max() > 0
    elif "face score" in source:
        assert outputs[0][..., 1].max() > 0.9
    else:
        assert outputs[0].argmax() in np.atleast_1d(expected)
