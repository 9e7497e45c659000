"""The pipelines in examples/, each run by its one command from a copy of its folder."""

import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

import dinfer
from dinfer.ir.dialects.hub import download
from tests.support import corpus
from tests.support.engines import own_engine
from tests.support.models import MINILM, minilm
from tests.support.processes import ROOT, run


@pytest.fixture
def example(ray_address, tmp_path):
    def lines(name, *arguments):
        script = shutil.copytree(ROOT / "examples" / name, tmp_path / name) / "run.py"
        result = run(script, *arguments, command=sys.executable, env={"RAY_ADDRESS": ray_address})
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return lines


def from_the_hub(address):
    try:
        return download(address)
    except dinfer.Error as error:
        pytest.skip(f"no model hub: {error}")


def test_the_text_pipeline_embeds_each_sentence_as_onnxruntime_does_alone(example):
    sentences = ["A dog runs.", "Puppies like to sprint across the park all day long.", "Où est la gare ?"]
    tokenizer = Tokenizer.from_file(str(from_the_hub(MINILM.replace("onnx/model.onnx", "tokenizer.json"))))
    vectors = []
    for encoding in map(tokenizer.compile().encode, sentences):
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = own_engine(minilm(), inputs)[0][0].mean(axis=0)
        vectors.append(mean / np.linalg.norm(mean))

    printed = [float(line.split()[0]) for line in example("text_pipeline", *sentences)]
    np.testing.assert_allclose(printed, np.dot(vectors, vectors[0]), atol=1e-4)  # it prints four places
    assert printed[1] > 0.3 > printed[2]


def test_the_image_pipeline_names_the_subjects_of_photographs(example, tmp_path):
    Image.open(corpus.sample("burger_224.png")).convert("RGB").save(burger := tmp_path / "burger.jpg")
    from_the_hub("hf://timm/resnet18.a1_in1k/model.safetensors")
    from_the_hub("hf://microsoft/resnet-18/config.json")
    lines = example("image_pipeline", corpus.sample("parrot.jpg"), burger)
    best = [re.search(r": (.*?) (\d\.\d+),", line).groups() for line in lines]
    assert [label for label, _ in best] == ["macaw", "cheeseburger"]
    assert all(float(probability) > 0.8 for _, probability in best)
