"""A config that comes with a load, as JSON."""

import json

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import dinfer
from dinfer.serving.repository import Folder
from tests.serving.repository.test_configuration import FULL
from tests.support.repositories import put

PATHS = """parameters { key: "weights" value { string_value: "/weights/a" } }
parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/envs/a" } }"""
STATE = {"input_name": "a", "output_name": "b", "data_type": "TYPE_FP32", "dims": [1]}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    files = {
        "m/config.pbtxt": FULL,
        "script/config.pbtxt": PATHS,
        "named/config.pbtxt": 'backend: "python" default_model_filename: "other.py"',
        "wrong/config.pbtxt": "input { dims: 1 }",
    }
    for name in (
        "m/labels.txt",
        "m/secret.txt",
        "m/initial_state/secret",
        "loose.onnx",
        "wrong/1/model.onnx",
    ):
        files[name] = "text"
    files |= {f"m/1/{name}": "" for name in ("model.onnx", "other.onnx", "model.py")}
    files |= {f"{model}/1/{name}": "" for model in ("script", "named") for name in ("model.py", "other.py")}
    folder = Folder(put(tmp_path_factory.mktemp("overridden"), files))
    folder.scan()
    return folder


def parameters(**values):
    return {"parameters": {key: {"string_value": value} for key, value in values.items()}}


@pytest.mark.parametrize(
    "options",
    [{}, {"preserving_proto_field_name": True}, {"use_integers_for_enums": True}],
    ids=["camel case", "as in the proto", "numbered enums"],
)
def test_json_means_what_the_same_text_does(repository, options):
    text = json_format.MessageToJson(text_format.Parse(FULL, ModelConfig()), **options)
    own, given = (repository.entry("m", override).configuration for override in ("", text))
    assert (given.policy, given.listing, given.load) == (own.policy, own.listing, own.load)
    assert given.stated == own.stated


@pytest.mark.parametrize("name", ["m", "script", "loose", "wrong"])
def test_it_takes_the_place_of_the_whole_config(repository, name):
    configuration = repository.entry(name, '{"max_batch_size": "3"}').configuration
    assert (configuration.listing[:3], configuration.load) == (([], [], 3), {})


def test_what_runs_stays_the_same(repository):
    assert repository.entry("named", "{}").versions[0].source.name == "other.py"
    given = parameters(weights="/weights/a", size="[0.5, -1e-3]") | {"default_model_filename": "model.py"}
    configuration = repository.entry("script", json.dumps(given)).configuration
    assert configuration.policy["parameters"] == {
        "weights": "/weights/a",
        "size": "[0.5, -1e-3]",
        "EXECUTION_ENV_PATH": "/envs/a",
    }


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("m", {"backend": "python"}),
        ("m", {"platform": "python"}),
        ("m", {"default_model_filename": "model.py"}),
        ("m", {"default_model_filename": "other.onnx"}),
        ("loose", {"backend": "python"}),
        ("script", {"default_model_filename": "other.py"}),
        ("named", {"default_model_filename": "model.py"}),
        ("m", {"output": [{"name": "y", "label_filename": "secret.txt"}]}),
        ("m", {"platform": "ensemble", "output": [{"name": "y", "label_filename": "secret.txt"}]}),
        ("m", {"sequence_batching": {"state": [STATE | {"initial_state": [{"data_file": "secret"}]}]}}),
        ("script", parameters(EXECUTION_ENV_PATH="mine")),
        ("script", parameters(weights="/weights/b")),
        ("script", parameters(weights="..")),
        ("script", parameters(weights="other.pkl")),
        ("script", parameters(handler="package:function")),
        ("script", parameters(mean="exit()")),
        ("script", parameters(voice="en; reboot")),
        ("script", parameters(voice="en\nreboot")),
        ("script", parameters(source="owner/repository")),
    ],
)
def test_it_reaches_no_other_code_or_file(repository, name, config):
    with pytest.raises(dinfer.Error) as raised:
        repository.entry(name, json.dumps(config))
    assert raised.value.code == "PERMISSION_DENIED"


@pytest.mark.parametrize(
    "text",
    [
        "max_batch_size: 1",
        "[]",
        '{"max_batchsize": 1}',
        '{"input": 1}',
        '{"name": "\\ud800"}',
        '{"a":' * 9999,
    ],
    ids=lambda text: text[:20],
)
def test_json_that_is_no_config(repository, text):
    with pytest.raises(dinfer.Error, match="The load's config is invalid") as raised:
        repository.entry("m", text)
    assert raised.value.code == "INVALID_ARGUMENT"
