"""How a repository finds a Python model, and what goes with it to its workers."""

import os

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig as TritonConfig

import dinfer
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.gateway.triton_json import as_json
from dinfer.serving.repository import Folder, program
from dinfer.serving.repository.stated_contract import stated_contract
from tests.support.repositories import put
from tests.support.triton import listed

PYTHON = 'backend: "python"\n'


def entry_of(folder, files):
    repository = Folder(put(folder / "m", files).parent)
    repository.scan()
    return repository.entry("m")


def config_for(folder, text, instances=1, on_a_gpu=False, **files):
    entry = entry_of(folder, {"1/model.py": "", "config.pbtxt": text, **files})
    return as_json(program.script_config(entry.configuration, "m", instances, on_a_gpu))


def test_the_schema_is_triton_s():
    def described(message):
        return {
            field.name: (
                (field.number, field.type, field.is_repeated, field.has_presence),
                field.message_type and described(field.message_type),
                field.enum_type and {value.name: value.number for value in field.enum_type.values},
            )
            for field in message.fields
        }

    assert described(ModelConfig.DESCRIPTOR) == described(TritonConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    ("files", "kind", "source"),
    [
        ({"1/model.py": ""}, "python", "1/model.py"),
        ({"1/model.py": "", "config.pbtxt": ""}, "python", "1/model.py"),
        ({"1/model.py": "", "1/model.onnx": ""}, "file", "1/model.onnx"),
        ({"1/model.py": "", "1/model.onnx": "", "config.pbtxt": PYTHON}, "python", "1/model.py"),
        ({"1/model.py": "", "config.pbtxt": 'backend: "onnxruntime"'}, "file", "1"),
        ({"1/run.py": "", "config.pbtxt": 'default_model_filename: "run.py"'}, "python", "1/run.py"),
        ({"1/model.onnx": "", "2/model.py": ""}, "python", "2/model.py"),
    ],
)
def test_which_models_are_scripts(tmp_path, files, kind, source):
    entry = entry_of(tmp_path, files)
    assert (entry.configuration.kind, entry.versions[0].source) == (kind, tmp_path / "m" / source)


def test_a_script_outside_a_version_is_no_model(tmp_path):
    assert not Folder(put(tmp_path, {"src/model.py": "", "tools/v1/model.py": "", "model.py": ""})).scan()


def test_a_model_s_own_folder_can_be_served(tmp_path):
    assert list(Folder(put(tmp_path / "m", {"1/model.py": "", "2/model.py": ""})).scan()) == ["m"]


def test_the_files_that_are_shipped_and_watched(tmp_path):
    packed = (
        'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/e.tgz" } }'
    )
    shipped = ["2/a/b/c/d/e/deep.py", "2/model.py", "config.pbtxt", "shared/words.txt"]
    shipped += ["2/.env", "2/out/today/.gitkeep"]
    others = ["1/model.py", "2/.git/HEAD", "2/__pycache__/model.pyc", "e.tgz"]
    put(tmp_path / "m", dict.fromkeys(shipped + others, ""))
    (tmp_path / "m/2/a/up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "m/2/pipe")
    entry = entry_of(tmp_path, {"config.pbtxt": PYTHON + packed})
    (tmp_path / "m/2/.outside").symlink_to(__file__)
    (tmp_path / "m/2/.weights.part").write_bytes(bytes(2 << 20))
    folders = {"2/out", "2/out/today"}
    assert program.shipped_files(entry.configuration, entry.versions[0]).keys() == {*shipped, *folders}

    def stamps():
        return Folder(tmp_path).scan(), entry_of(tmp_path, {}).versions[0].stamp

    before = stamps()
    put(tmp_path / "m", {"2/a/__pycache__/new.pyc": ""})
    assert stamps() == before
    put(tmp_path / "m", {"1/model.py": "another version"})
    assert stamps()[1] == before[1]
    for name in (shipped[0], "shared/words.txt"):
        before = stamps()
        put(tmp_path / "m", {name: "changed"})
        scanned, version = stamps()
        assert (scanned == before[0], version == before[1], version <= scanned["m"]) == (False, False, True)


def test_the_defaults_of_a_script_s_config(tmp_path):
    """These are the values that Triton 2.51 passes to a model with no config."""
    group = {"name": "m", "kind": "KIND_CPU", "count": 1, "passive": False, "host_policy": ""}
    assert config_for(tmp_path, "") == {
        "name": "m",
        "backend": "python",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": 0,
        "optimization": {
            "priority": "PRIORITY_DEFAULT",
            "input_pinned_memory": {"enable": True},
            "output_pinned_memory": {"enable": True},
            "gather_kernel_buffer_threshold": 0,
            "eager_batching": False,
        },
        "instance_group": [group | {"gpus": [], "secondary_devices": [], "profile": []}],
        "default_model_filename": "model.py",
        **dict.fromkeys(("platform", "runtime"), ""),
        **{key: [] for key in ("input", "output", "batch_input", "batch_output", "model_warmup")},
        **{key: {} for key in ("cc_model_filenames", "metric_tags", "parameters")},
    }


def test_all_that_a_config_states_reaches_the_script(tmp_path):
    text = f"""{PYTHON} name: "m" max_batch_size: 8 default_model_filename: "model.py"
        {listed("input", "x", [-1, 2], "allow_ragged_batch: true")}
        {listed("output", "y", [1], "reshape { shape: [] }", "INT64")}
        parameters [ {{ key: "a" value {{ string_value: "é\\"" }} }}, {{ key: "b" value {{}} }} ]
        instance_group {{ name: "g" kind: KIND_CPU count: 2 }} version_policy {{ all {{}} }}
        optimization {{ input_pinned_memory {{}} output_pinned_memory {{}} }}
        model_warmup {{ inputs {{ key: "x" value {{ zero_data: true dims: [0x10, -1] }} }} }}
        sequence_batching {{ max_sequence_idle_microseconds: 5 direct {{ minimum_slot_utilization: 0.5f }}
          control_input {{ name: "s" control {{ fp32_false_true: [0, 1] }} }} }}"""
    given = json_format.ParseDict(config_for(tmp_path, text, instances=2), TritonConfig())
    assert given == text_format.Parse(text, TritonConfig())


def test_what_triton_normalizes(tmp_path):
    text = "max_batch_size: 8 dynamic_batching {} instance_group [{ count: 2 }, { kind: KIND_GPU gpus: 3 }]"
    config = config_for(tmp_path, text, 3)
    assert config["dynamic_batching"]["preferred_batch_size"] == [8]
    groups = [(each["name"], each["kind"], each["count"], each["gpus"]) for each in config["instance_group"]]
    assert groups == [("m_0", "KIND_CPU", 2, []), ("m_1", "KIND_CPU", 1, [])]
    (group,) = config_for(tmp_path, text, 5, on_a_gpu=True)["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_GPU", 5, [0])
    for own, microseconds in (("", 1_000_000), ("sequence_timeout: 3", 3_000_000)):
        config = config_for(tmp_path, "sequence_batching {}", **{"dinfer.yaml": own})
        assert config["sequence_batching"]["max_sequence_idle_microseconds"] == microseconds


def test_a_packed_environment_needs_one_in_its_place(tmp_path):
    text = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/envs/a.tar.gz" } }'
    configuration = entry_of(tmp_path, {"1/model.py": "", "config.pbtxt": text}).configuration
    with pytest.raises(dinfer.Error, match=r"EXECUTION_ENV_PATH.*`environment` in dinfer\.yaml"):
        program.check_environment(configuration, is_chosen=False)
    assert "not in its EXECUTION_ENV_PATH" in program.check_environment(configuration, is_chosen=True)[0]


@pytest.mark.parametrize(
    ("model", "own", "message"),
    [
        ("model.py", "stages: 2", "stages does not apply to a Python model"),
        ("model.py", "max_batch: 2", "max_batch does not apply to a Python model"),
        ("model.py", "environment: ../../bin", "environment must be a name"),
        ("model.onnx", "environment: speech", "environment does not apply to an ONNX or TFLite model"),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(tmp_path, model, own, message):
    with pytest.raises(dinfer.Error, match=message):
        entry_of(tmp_path, {f"1/{model}": "", "dinfer.yaml": own})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input { name: "x" dims: 1 }', "the data_type and the dims of the input 'x'"),
        ('output { name: "y" data_type: TYPE_FP32 }', "the data_type and the dims of the output 'y'"),
        (listed("input", "x", [1]) * 2, "the input 'x' twice"),
        (listed("input", "x", [4], "reshape { shape: [3] }"), "differ in size"),
    ],
)
def test_a_script_s_tensors_must_be_stated_in_full(tmp_path, text, message):
    configuration = entry_of(tmp_path, {"1/model.py": "", "config.pbtxt": text}).configuration
    with pytest.raises(dinfer.Error, match=message):
        stated_contract(configuration.listing, configuration.stated)
