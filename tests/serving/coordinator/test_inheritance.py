from types import SimpleNamespace

from dinfer.serving.coordinator import inheritance
from dinfer.serving.coordinator.models.manager import ModelManager
from dinfer.serving.gateway.table import Routes


def test_a_plan_that_has_begun_to_drain_is_not_taken_over():
    """It would be removed under the model that had taken it."""
    found = inheritance.Inheritance(
        {"old": Routes(None, [], testament=inheritance.Testament("same", []))}, []
    )
    deployment = SimpleNamespace(inheritance=found, trim=lambda _: None)
    manager = ModelManager(
        SimpleNamespace(scan=dict), deployment, SimpleNamespace(offer=lambda _: None), None
    )
    assert found.take_over("same") == "old"
    manager.load_all(need_one=False)
    assert found.take_over("same") is None
