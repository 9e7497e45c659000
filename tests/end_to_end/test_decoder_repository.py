"""Language models that a repository does not serve as text, or holds back."""

import numpy as np
import onnx
import pytest

import dinfer
from tests.support.decoders import export
from tests.support.repositories import put


def test_what_cannot_generate_fails_its_own_load(shared, caplog):
    for name in "tensors", "template", "listed", "checked":
        export(shared.folder / name / "1", blocks=1)
        (shared.folder / name / "dinfer.yaml").write_text(f"generate: {name != 'tensors'}")
    (shared.folder / "template/1/chat_template.jinja").write_text("{% for")
    (shared.folder / "listed/config.pbtxt").write_text(
        'input { name: "input_ids" data_type: TYPE_INT64 dims: [-1, -1] }'
    )
    put(shared.folder, {"checked/dinfer.yaml": "generate: true\nchecks: [{inputs: x.npy, outputs: y.npy}]"})
    with dinfer.Client(shared.load(failing=["template", "listed", "checked"]).address) as client:
        problems = {each["name"]: each["problem"] for each in client.status()["models"]}
    assert "chat template" in problems["template"]
    assert "may list no tensors" in problems["listed"]
    assert "takes no checks" in problems["checked"]
    assert "tensors is served as tensors, cache and all; --generate" in caplog.text


def test_a_version_whose_logits_are_nan_is_held_back_and_a_warm_up_is_ignored(shared):
    shared.clear()
    address, folder = shared.load().address, shared.folder / "spoilt"
    export(folder / "1", blocks=1)
    warm_up = 'model_warmup { batch_size: 1 inputs { key: "x" value { input_data_file: "absent" } } }'
    put(folder, {"dinfer.yaml": "generate: true", "config.pbtxt": warm_up})
    with dinfer.Client(address) as client:
        client.load("spoilt")
        model = onnx.load(path := export(folder / "2", blocks=1) / "model.onnx")
        weights = max(model.graph.initializer, key=lambda each: len(each.raw_data))
        weights.raw_data = np.full(weights.dims, np.nan, np.float32).tobytes()
        onnx.save(model, path)
        with pytest.raises(dinfer.Error, match="logits that are not numbers"):
            client.load("spoilt")
        (serving,) = (
            each for each in client.status()["models"] if each["name"] == "spoilt" and each["ready"]
        )
    assert serving["version"] == "1"
    assert "Ignored in config.pbtxt: model_warmup." in serving["notes"]
