"""The corpus's known answers, through the command line alone."""

import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from tests.support import corpus
from tests.support.command import command

IMAGENET = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
FLAGS = {  # by what the manifest says of a sample's preparation
    r"x/127\.5-1": "--scale 1/127.5 --mean 1",
    r"\(x-127\)/128": "--mean 127 --std 128",
    "ImageNet": f"--scale 1/255 {IMAGENET}",
    "x/255": "--scale 1/255",
    "^quantize": "-q",
    "uint8|^none": "",
}


def answers(*models):
    return [each for each in corpus.manifest()["known_answers"] if each["model"].startswith(models)]


def run(answer, more=""):
    flags = next(flags for pattern, flags in FLAGS.items() if re.search(pattern, answer["preprocess"]))
    model, sample = corpus.path(answer["model"]), corpus.sample(answer["sample"])
    return command(f"run {model} -d {sample} {flags} {more} --json").json


def arrays(model, more=""):
    corpus.require()
    (answer,) = answers(model)
    return answer["expected"], [np.reshape(o["data"], o["shape"]) for o in run(answer, more)["outputs"]]


@pytest.mark.parametrize("model", ["mobilenet", "mlperf", "tflm_mnist", "mnist", "shufflenet"])
def test_classifiers(model):
    corpus.require()
    cases = [answer for answer in answers(model) if not answer["sample"].endswith(".pb")]
    assert cases
    for answer in cases:
        ((best,),) = run(answer, "--top 1 -N")["outputs"][0]["top"]
        assert best["index"] in np.ravel(answer["expected"]), answer


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("mobilenet_v1_025_224_f32.tflite", ""),
        ("shufflenet_v2_qoperator_int8.onnx", "--labels {}/samples/imagenet_labels.txt"),
        ("shufflenet_v2_qoperator_int8.onnx", "--labels {}/tflite/mobilenet_v2_224_int8.tflite"),
    ],
)
def test_labels_packed_or_given(model, flags):
    corpus.require()
    (output,) = run(answers(model)[0], "--top 2 -N " + flags.format(corpus.FOLDER))["outputs"]
    assert output["top"][0][0]["label"] == "cheeseburger"


def test_golden_outputs():
    corpus.require()
    cases = [answer for answer in answers("mnist", "arm_ds_cnn") if "input" in answer["sample"]]
    assert len(cases) == 4
    for answer in cases:
        golden = corpus.sample(answer["sample"].replace("input", "output"))
        assert run(answer, f"-C {golden} --tolerance-steps 0")["comparisons"][0]["passed"]


def test_detections():
    expected, (_, classes, scores, _) = arrays("ssd_mobilenet")
    assert sorted(classes[0, :4]) == sorted(label for label, _ in expected)
    assert scores[0, 3] > 0.4


def test_segmentation():
    floor, (scores,) = arrays("deeplabv3")
    golden = np.asarray(Image.open(corpus.sample("segmentation_golden.png")))
    assert (scores[0].argmax(-1) * 10 == golden).mean() >= floor


def test_faces():
    assert arrays("mediapipe_blazeface", "-o classificators")[1][0].max() > 0
    assert arrays("ultraface", "-o scores")[1][0][..., 1].max() > 0.9


def test_a_subgraph_by_number_is_that_signature():
    path = corpus.path("lyra_quantizer_f32.tflite")
    interpreter = Interpreter(str(path))
    for name in interpreter.get_signature_list():
        index = interpreter.get_signature_runner(name)._subgraph_index
        by_number = command(f"run {path} -x {index} -A --json").json
        assert by_number["outputs"] == command(f"run {path} --signature {name} --json").json["outputs"]
