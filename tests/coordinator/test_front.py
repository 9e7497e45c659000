"""Several gateways as one, on a Ray that is made up."""

import threading
from types import SimpleNamespace

import pytest

from dinfer.coordinator import actors, front
from dinfer.coordinator.estate import Estate, LeftGateway
from dinfer.coordinator.resources import Cluster, Node
from dinfer.errors import UnavailableError
from dinfer.gateway.settings import Addresses
from dinfer.gateway.table import RoutingTable

ADDRESSES = Addresses("127.0.0.1:1", None, None)


class Gateway:
    """It has routes to a worker that is away."""

    def __init__(self, actor, node, survey, started):
        self.actor, self.node, self.addresses = actor, node, ADDRESSES
        self.lost, self.calls = threading.Event(), actor

    def relay(self, on_command):
        pass

    def call(self, method, *arguments):
        self.calls.append(method)
        if method == "publish":
            raise UnavailableError("Cannot reach the worker.")


@pytest.fixture
def adopting(monkeypatch):
    cluster, stopped, fronts = Cluster(dict.fromkeys("ab", Node({}, {}, "127.0.0.1:2"))), [], []
    monkeypatch.setattr(front, "GatewayClient", Gateway)
    monkeypatch.setattr(actors, "cluster", lambda: cluster)
    monkeypatch.setattr(actors, "own_node", lambda: "b")
    monkeypatch.setattr(actors, "stop", lambda handles, _: stopped.extend(handles))

    def adopt(count):
        """Gives what the gateways on a and b were called for, and those that were stopped."""
        site = SimpleNamespace(name="model", survey=SimpleNamespace(cluster=lambda *_, **__: cluster))
        left = [LeftGateway([], ADDRESSES, node) for node in "ab"]
        fronts.append(front.Front(site, None, "", count, {}, Estate(gateways=left, catalogue=object())))
        fronts[-1].start()
        return fronts[-1], [each.actor for each in left], stopped

    yield adopt
    for each in fronts:
        each.close(leave_running=True)


def test_a_worker_that_is_away_keeps_no_gateway_from_its_routes_and_catalogue(adopting):
    gateways, calls, _ = adopting(2)
    with pytest.raises(UnavailableError):
        gateways.publish(RoutingTable())
    assert calls == [["publish", "offer", "publish"]] * 2


def test_a_deployment_is_adopted_though_its_cluster_now_has_too_few_nodes(adopting, caplog):
    assert len(adopting(3)[0].addresses) == 2
    assert "The rest will start when it has more" in caplog.text


def test_gateways_beyond_the_count_serve_until_the_start_has_succeeded(adopting):
    gateways, (on_a, _), stopped = adopting(1)
    assert not stopped
    gateways.stop_surplus()
    assert [each is on_a for each in stopped] == [True]
