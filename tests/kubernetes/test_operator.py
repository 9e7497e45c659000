"""KubeRay's operator checks more than the API server does, and starts no pod for an object that fails."""

import copy
from pathlib import Path

import pytest
import yaml

from tests.kubernetes.manifests import CLUSTERS, groups, one
from tests.kubernetes.operator_rules import refusals

MISTAKES = yaml.safe_load(Path(__file__).with_name("mistakes.yaml").read_text())


def changed(item, changes):
    item = copy.deepcopy(item)
    roots = {"metadata": item["metadata"]} | groups(item)
    for path, value in changes.items():
        *parents, field = path.split(".")
        place = roots[parents.pop(0)] if parents and parents[0] in roots else item["spec"]
        if path == "env":
            place = roots["headgroup"]["template"]["spec"]["containers"][0]
        for parent in parents:
            place = place.setdefault(parent, {})
        if value is None:
            del place[field]
        else:
            place[field] = value
    return item


@pytest.mark.parametrize("folder", CLUSTERS)
def test_the_operator_accepts_every_cluster(built, folder):
    assert refusals(one(built[folder], "RayCluster")) == []


def test_each_mistake_breaks_its_rule_and_no_other(built):
    item = one(built["base"], "RayCluster")
    found = {rule: refusals(changed(item, changes)) for rule, changes in MISTAKES.items()}
    assert found == {rule: [rule] for rule in found}
