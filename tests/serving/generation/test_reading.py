"""Finding a language model's files, and refusing what cannot generate."""

import json
import sys

import onnx
import pytest
from huggingface_hub import constants

from dinfer.errors import ModelError, UsageError
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Graph
from dinfer.ir.graph.decoder import decoder_of
from dinfer.options.model import GenerationOptions
from dinfer.serving.generation.exports import model_in, name_of_export
from dinfer.serving.generation.reading import check_libraries, read_decoder
from dinfer.serving.repository import Folder, SingleModel
from tests.support import decoders
from tests.support.decoders import CHAT_TEMPLATE, KINDS


def read(source, **options):
    file = model_in(source)
    graph, files = read_decoder(file, read_model(file), GenerationOptions(**options))
    return decoder_of(graph), files


def export(folder, kind="genai", model="model.onnx", **options):
    decoders.export(folder, kind, blocks=1, **options)
    (folder / model).parent.mkdir(exist_ok=True)
    (folder / "model.onnx").rename(folder / model)
    return folder


def update(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", ["model.onnx", "onnx/decoder_model_merged.onnx", "other.onnx"])
def test_the_files_are_found_beside_it_or_one_folder_up(tmp_path, kind, model):
    decoder, files = read(export(tmp_path, kind, model, end_tokens=[0, 77]))
    assert (decoder, files) == read(tmp_path / model)
    assert (decoder.max_context, files.end_tokens, files.chat_template) == (256, (0, 77, 2), CHAT_TEMPLATE)
    assert files.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def test_another_models_files_one_folder_up_are_not_mixed_in(tmp_path):
    export(tmp_path, "optimum", end_tokens=[77])
    (export(tmp_path / "own") / "chat_template.jinja").unlink()
    _, files = read(tmp_path / "own")
    assert (files.end_tokens, files.chat_template) == ((2,), "")


def test_older_forms_of_the_tokenizers_config(tmp_path):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    end = {"content": "<|endoftext|>", "__type": "AddedToken"}
    update(export(tmp_path, "merged") / "tokenizer_config.json", chat_template=templates, eos_token=end)
    _, files = read(tmp_path)
    assert (files.chat_template, files.end_tokens) == ("plain", (2, 0))


@pytest.mark.parametrize("address", ["hf://some/Tiny-0.5B", "hf://some/Tiny-0.5B@main/onnx/model.onnx"])
def test_a_hub_repository(tmp_path, monkeypatch, address):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--some--Tiny-0.5B", "a" * 40
    snapshot = export(repository / "snapshots" / commit, model="onnx/model.onnx")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert read(address) == read(snapshot)
    assert name_of_export(address) == "Tiny-0.5B"


def test_the_context_is_the_models_own_up_to_a_limit(tmp_path):
    export(tmp_path, "optimum", context=5000)
    assert [read(tmp_path, max_context=n)[0].max_context for n in (None, 100, 5000)] == [4096, 100, 5000]
    with pytest.raises(ModelError, match="max_context is 5001, but its own context is 5000"):
        read(tmp_path, max_context=5001)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "no tokenizer.json beside it"),
        ("tokenizer.json", "{", "tokenizer.json is not valid JSON"),
        ("tokenizer.json", '{"added_tokens": [1]}', "added_tokens"),
        ("genai_config.json", None, "no config.json or genai_config.json"),
        ("genai_config.json", "[]", "must hold a JSON object"),
        (
            "genai_config.json",
            '{"model": {"context_length": 9}}',
            "no config beside it gives the size of axis 3",
        ),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id must be a token"),
        ("config.json", '{"is_encoder_decoder": true}', "encoder-decoder"),
        ("model.onnx", None, "has no .onnx file"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, name, content, words):
    path = export(tmp_path / "export") / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ModelError, match=words):
        read(path.parent)


def add_input(name):
    return lambda graph: graph.input.append(onnx.helper.make_tensor_value_info(name, 1, [1]))


def fix_size(place, axis):
    return lambda graph: setattr(graph.input[place].type.tensor_type.shape.dim[axis], "dim_value", 8)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (add_input("encoder_hidden_states"), "shows an encoder-decoder"),
        (add_input("pixel_values"), "it needs 'pixel_values'"),
        (lambda graph: graph.output.pop(), "next value of its input 'past_key_values.0.value'"),
        (lambda graph: graph.output.pop(0), "no output 'logits'"),
        (fix_size(0, 1), r"'input_ids' is \[batch_size, 8\]"),
        (fix_size(3, 2), "one axis that grows"),
    ],
)
def test_a_graph_that_cannot_generate_is_refused(tmp_path, change, words):
    model = onnx.load(path := export(tmp_path, "optimum") / "model.onnx")
    change(model.graph)
    onnx.save(model, path)
    with pytest.raises(ModelError, match=f"Cannot generate text with .*model.onnx: .*{words}"):
        read(path)


def test_tflite_is_refused():
    with pytest.raises(ModelError, match="only an ONNX file"):
        read_decoder("model.tflite", Graph("tflite", "", (), (), (), {}), GenerationOptions())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(UsageError, match=r"needs jinja2.*dinfer\[generate\]"):
        check_libraries()


@pytest.mark.parametrize(
    ("folder", "model"),
    [(".", "lm.onnx"), ("lm", "1/model.onnx"), ("lm/1", "model.onnx"), ("lm", "onnx/model.onnx")],
)
def test_a_changed_template_is_a_changed_version(tmp_path, folder, model):
    own = export(tmp_path / folder, model=model)
    for repository in Folder(tmp_path), SingleModel(own / model, "lm", False, generates=True):
        stamps = []
        for _ in range(2):
            scanned, (version,) = repository.scan()["lm"], repository.entry("lm").versions
            assert version.source == own / model
            assert version.stamp <= scanned
            stamps.append(version.stamp)
            with (own / "chat_template.jinja").open("a") as file:
                file.write(" ")
        assert stamps[0] != stamps[1]
