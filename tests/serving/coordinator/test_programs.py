"""What a Python model's workers ask Ray for."""

from types import SimpleNamespace

import pytest

from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.coordinator.models.programs import _choose_workers
from dinfer.serving.coordinator.standalone import Remotes
from tests.serving.repository.test_program import entry_of


@pytest.mark.parametrize(
    ("kind", "given", "has_gpu", "asked", "notes"),
    [
        ("KIND_GPU", {}, True, 0.01, 0),
        ("KIND_GPU", {}, False, 0, 1),
        ("KIND_GPU", {"python.GPU": 1}, False, 1, 0),
        ("KIND_GPU", {"python.GPU": 0}, True, 0, 0),
        ("KIND_AUTO", {"python.GPU": 0.5}, True, 0.5, 0),
        ("KIND_CPU", {}, True, 0, 0),
    ],
)
def test_instances_on_a_gpu_share_it_unless_resources_are_given(tmp_path, kind, given, has_gpu, asked, notes):
    entry = entry_of(tmp_path, {"1/model.py": "", "config.pbtxt": f"instance_group {{ kind: {kind} }}"})
    deployment = SimpleNamespace(
        remotes=Remotes({}, "", None), has_any=lambda name: has_gpu and name == "GPU"
    )
    found = _choose_workers(deployment, entry.configuration, LoadSettings(resources=given))
    assert (found.resources.get("GPU", 0), found.on_a_gpu, len(found.notes)) == (asked, bool(asked), notes)
