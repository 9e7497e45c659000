"""The examination of nodes, on a Ray that is made up."""

import threading
from types import SimpleNamespace

import pytest

from dinfer import timers
from dinfer.backend.registry import BackendChoice
from dinfer.errors import UnavailableError
from dinfer.serving.coordinator.placement.resources import Cluster, Node
from dinfer.serving.coordinator.ray import actors, node_probe, portable, shipping
from tests.support.processes import wait_until

MOCK = BackendChoice("mock", "mock")


@pytest.fixture
def stock(monkeypatch):
    """Two nodes with only Ray, which remembers the environments that have failed, as the real one does."""
    state = SimpleNamespace(has_index=False, failed=[], asked=set(), proceed=threading.Event())

    def run_on(node, function, argument, environment=None, seconds=0):
        state.asked.add(node)
        if function is portable.inventory:
            return "", {}
        assert state.proceed.wait(10)
        if "pip" not in environment:
            return "No module named 'numpy'"
        if not state.has_index and (node, environment) not in state.failed:
            state.failed.append((node, environment))
        if (node, environment) in state.failed:
            raise UnavailableError("Could not start a process there: its runtime_env failed: no index")
        return {}, 1

    monkeypatch.setattr(actors, "run_on", run_on)
    monkeypatch.setattr(actors, "cluster", lambda: Cluster(dict.fromkeys("ab", Node({}, {}))))
    monkeypatch.setattr(actors, "own_environment", dict)
    monkeypatch.setattr(shipping, "upload", lambda _: None)
    state.proceed.set()
    return state


def test_a_refusal_stands_while_the_node_is_asked_again_and_a_mended_node_is_used(stock, shorten):
    shorten(timers.NODE_REFUSAL, 0)
    nodes = node_probe.NodeProbe(embedded=False)
    refusal = nodes.cluster([MOCK]).barred["mock"]["a"]
    assert refusal == "No module named 'numpy'; its runtime_env failed: no index."
    stock.proceed.clear()
    assert nodes.cluster([MOCK]).barred["mock"]["a"] == refusal
    stock.has_index = True
    stock.proceed.set()
    wait_until(lambda: not nodes.cluster([MOCK]).barred["mock"], 10)


def test_pip_fails_once_on_a_node_for_all_backends(stock):
    node_probe.NodeProbe(embedded=False).cluster([MOCK, node_probe.GATEWAY])
    assert sorted(node for node, _ in stock.failed) == ["a", "b"]


def test_what_is_pinned_to_one_node_installs_nothing_on_the_others(stock):
    stock.has_index = True
    nodes = node_probe.NodeProbe(embedded=False)
    nodes.cluster([node_probe.GATEWAY], only="b")
    assert "pip" in nodes.options(node_probe.GATEWAY, "b", pinned=True)["runtime_env"]
    assert stock.asked == {"b"}
