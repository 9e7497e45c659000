import math

import pytest

from dinfer.backend.registry import parse_choices
from dinfer.errors import UsageError
from dinfer.serving.coordinator.placement.resources import (
    Cluster,
    Node,
    WorkerSpec,
    overridden,
    resources_by_backend,
    shortage,
)

CHOICES = parse_choices("fast=mock,slow=mock,cuda,board=mock")


def test_an_instance_overrides_its_kind_which_overrides_the_backend():
    given = {"mock.npu": 1, "fast.npu": 2, "slow.npu": 0, "fast.node:10.0.0.1": 0.01, "cuda.CPU": 1.5}
    found = resources_by_backend(given, CHOICES)
    assert overridden({"GPU": 1}, found["cuda"]) == {"GPU": 1, "CPU": 1.5}
    assert overridden({"npu": 4}, found["fast"]) == {"npu": 2, "node:10.0.0.1": 0.01}
    assert overridden({"npu": 4}, found["slow"]) == {}


@pytest.mark.parametrize(
    ("key", "amount", "words"),
    [
        ("npu", 1, "must be BACKEND.NAME"),
        ("mock.", 1, "must be BACKEND.NAME"),
        ("mokc.npu", 1, "for one of 'fast', 'mock'"),
        ("board.npu", 1, "standalone"),
        ("mock.object_store_memory", 1, "no worker"),
        ("cuda.GPU", 1.5, "whole number of GPUs"),
        ("cuda.memory", 0.5, "whole number of bytes"),
        *(("mock.npu", amount, "takes 0, or") for amount in (-1, 1e-9, math.nan, math.inf, "1", True, None)),
    ],
)
def test_what_is_refused(key, amount, words):
    with pytest.raises(UsageError, match=words):
        resources_by_backend({key: amount}, CHOICES, standalone=["board"])


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"GPU": 1, "npu": 1}, "no node of this Ray has any 'npu'"),
        ({"GPU": 2}, "no one node"),
        ({"GPU": 1, "memory": 1 << 30}, "1 'GPU' and 1,024 MiB of memory, and there is no room for 3 more"),
    ],
)
def test_a_shortage_names_the_resource(needs, words):
    node = Node({"GPU": 1, "memory": 1 << 32}, {})
    assert words in shortage(WorkerSpec(CHOICES[2], needs), 3, Cluster({"a": node, "b": node}))
