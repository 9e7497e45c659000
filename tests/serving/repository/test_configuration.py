"""config.pbtxt and dinfer.yaml. Triton's own schema, from tritonclient, judges the text format."""

import contextlib

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

import dinfer
from dinfer.serving.repository import Folder
from tests.support.repositories import put

FULL = """
# A comment may hold anything: { [ " \x0c name: \u2028 }
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 16
input [
  { name: "pixels", data_type: TYPE_FP32, format: FORMAT_NCHW, dims: [ 3, -1, -1 ] },
  { name: 'si' "ze" data_type: TYPE_INT64 dims: 1 reshape: { shape: [ ] } optional: true }
]
output { name: "scores"; data_type: TYPE_FP32; dims: [ 3 ]; label_filename: "labels.txt" }
instance_group [ { count: 2 kind: KIND_CPU }, { kind: KIND_GPU gpus: [ 0, 1 ] } ]
dynamic_batching <
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 250
  preserve_ordering: true
  priority_levels: 3
  default_priority_level: 2
  default_queue_policy { timeout_action: REJECT default_timeout_microseconds: 500000 max_queue_size: 9 }
>
version_policy: { latest: { num_versions: 2 } }
optimization { execution_accelerators { gpu_execution_accelerator : [ {
  name : "tensorrt" parameters { key: "precision_mode" value: "FP16" }
} ] } }
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
model_warmup [ { name: "zeros" batch_size: 1 inputs { key: "pixels" value { zero_data: true } } } ]
"""


def entry_with(folder, files):
    versions = {f"{number}/model.onnx": b"x" for number in (1, 2, 3)}
    put(folder / "m", {**versions, "labels.txt": "\ufeffcat\r\nsea lion\r\n\r\nélan\r\n", **files})
    repository = Folder(folder)
    repository.scan()
    return repository.entry("m")


def configured(folder, text):
    return entry_with(folder, {"config.pbtxt": text}).configuration


@pytest.mark.parametrize("rewritten", [False, True])
def test_what_is_followed_and_what_is_named(tmp_path, rewritten):
    judged = text_format.Parse(FULL, ModelConfig())
    found = configured(tmp_path, text_format.MessageToString(judged) if rewritten else FULL)
    assert found.policy == {
        "parameters": {"intra_op_thread_count": "1"},
        "timeout_limits": "nothing",
        "batch_delay": 0.00025,
        "preferred_batches": (4, 8),
        "default_priority": 2,
        "default_timeout": 0.5,
        "input_formats": {"pixels": "FORMAT_NCHW"},
        "labels": {"scores": ("labels.txt", ("cat", "sea lion", "", "élan"))},
    }
    assert (found.load, found.newest) == ({"replicas": 3}, 2)
    assert found.listing == (
        [("pixels", np.float32, (3, None, None), (3, None, None), False), ("size", np.int64, (1,), (), True)],
        [("scores", np.float32, (3,), (3,), False)],
        judged.max_batch_size,
        (),
        (),
    )
    (ignored,) = found.notes
    assert set(ignored.removeprefix("Ignored in config.pbtxt: ").rstrip(".").split(", ")) == {
        "instance_group.kind",
        "instance_group.gpus",
        "dynamic_batching.preserve_ordering",
        "dynamic_batching.default_queue_policy.max_queue_size",
        "optimization",
    }


@pytest.mark.parametrize(
    ("policy", "newest", "versions"),
    [("", 1, "321"), ("all {}", None, "321"), ("specific: { versions: [1, 3] }", None, "31")],
)
def test_version_policies(tmp_path, policy, newest, versions):
    entry = entry_with(tmp_path, {"config.pbtxt": f"version_policy {{ {policy} }}"})
    assert (entry.configuration.newest, [v.number for v in entry.versions]) == (newest, list(versions))
    assert not entry.configuration.notes


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("version_policy { specific { versions: [1, 7] } }", "names the versions [7]"),
        ('name: "other"', "calls it 'other'"),
        ('backend: "openvino"', "Its backend 'openvino' is not used"),
        ("max_batchsize: 8", "Ignored in config.pbtxt: max_batchsize."),
        # Triton has further sequences wait, where a cap would refuse them.
        ("sequence_batching { oldest { max_candidate_sequences: 2 } }", "sequence_batching.oldest"),
    ],
)
def test_notes(tmp_path, text, note):
    assert note in configured(tmp_path, text).notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batch_size: 8\ninput [ {", "is invalid: it ends before a closing }"),
        ("name: 'm'\nmax_batch_size = 8", "is invalid: 2:16"),
        ("max_batch_size: -1", "max_batch_size takes a whole number from 0"),
        ("max_batch_size: 1 max_batch_size: 2", "given twice"),
        ("input { dims: 1 }", "an input has no name"),
        ("input { name: 'x' data_type: FP32 }", "data_type 'FP32' of 'x' is unknown"),
        ("input { name: 'x' optional: yes }", 'Expected "true" or "false"'),
        ("dynamic_batching: true", "takes fields in braces"),
        ("instance_group { count: 100000 }", "over 1024 instances"),
        ("a {" * 5000, "nested too deeply"),
        ('output { label_filename: "absent.txt" }', "Cannot read .*absent.txt"),
        ('output { label_filename: "../../etc" }', "outside the model's folder"),
        ('output { label_filename: ".link" }', "is hidden"),
        ('default_model_filename: "/etc/model.onnx"', "outside the model's folder"),
        ('backend: "vllm"', "needs Triton's backend 'vllm'"),
        ('platform: "ensemble"', "needs an ensemble_scheduling"),
        ("version_policy { specific { versions: 7 } }", r"for the versions \[7\]"),
        (b"name: '\xff'", "not UTF-8"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_config_is_explained(tmp_path, text, message):
    with pytest.raises(dinfer.Error, match=message):
        configured(tmp_path, text)


@settings(max_examples=150)
@given(
    start=st.integers(0, len(FULL)),
    length=st.integers(0, 30),
    insert=st.text('{}[]<>:,"#\\0-a \n', max_size=3),
)
def test_a_damaged_config_raises_only_dinfer_s_errors(tmp_path_factory, start, length, insert):
    with contextlib.suppress(dinfer.Error):
        found = configured(
            tmp_path_factory.getbasetemp() / "damaged_config", FULL[:start] + insert + FULL[start + length :]
        )
        assert all(isinstance(note, str) for note in found.notes)


def test_dinfer_yaml_overrides_triton_s_config(tmp_path):
    own = (
        "backends: [mock, onnxruntime]\nstages: 2\nreplicas: 1\nmax_batch: 4\noptions: {mock: {layer_ms: 5}}"
    )
    found = entry_with(tmp_path, {"config.pbtxt": FULL, "dinfer.yaml": own}).configuration
    assert found.load == {
        "backends": ["mock", "onnxruntime"],
        "stages": 2,
        "replicas": 1,
        "max_replicas": None,
        "options": {"mock.layer_ms": 5},
    }
    assert (found.policy["max_batch"], found.policy["batch_delay"]) == (4, 0.00025)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicsa: 2", r"unknown key 'replicsa' \(did you mean 'replicas'\?\)"),
        ("backend: mock", r"did you mean 'backends'"),
        ("max_batch_size: 8", r"did you mean 'max_batch'"),
        ("stages: two", "stages must be a whole number of 1 or more, not 'two'"),
        ("stages: 1\nstages: 2", "'stages' twice"),
        ("- replicas", "must be a mapping"),
        ("replicas: !!python/name:os.getpid", "not valid YAML"),
        ("format_version: 2", "must be 1, in this release"),
    ],
)
def test_a_wrong_dinfer_yaml_is_explained(tmp_path, text, message):
    with pytest.raises(dinfer.Error, match=message):
        entry_with(tmp_path, {"dinfer.yaml": text})
