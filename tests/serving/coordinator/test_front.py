"""Several gateways as one, on a Ray that is made up."""

import pickle
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from dinfer.errors import UnavailableError
from dinfer.serving.coordinator import front
from dinfer.serving.coordinator.estate import Estate, LeftGateway
from dinfer.serving.coordinator.placement.resources import Cluster, Node
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.gateway import server
from dinfer.serving.gateway.catalogue import Catalogue, Offer, Policy
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Routes, RoutingTable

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


def test_gateways_are_sent_only_what_has_changed_and_everything_after_a_failure(adopting, monkeypatch):
    gateways, real, sent = adopting(2)[0], {node: server.Gateway() for node in "ab"}, []
    monkeypatch.setattr(server, "run_on_loop", lambda coroutine: coroutine.close())

    def deliver(client, method, *arguments):
        sent.append(pickle.dumps(arguments))
        getattr(real[client.node], method)(*pickle.loads(sent[-1]))

    def announce(**workers):
        """Gives the models whose routes or offers were sent."""
        table = RoutingTable(plans={name: Routes(f"{name} wiring", [[w]]) for name, w in workers.items()})
        catalogue = Catalogue(
            [Offer(name, Policy(), notes=(f"{name} on {w}",)) for name, w in workers.items()]
        )
        sent.clear()
        gateways.publish(table)
        gateways.offer(catalogue)
        assert all((each._table, each._catalogue) == (table, catalogue) for each in real.values())
        return [name for name in workers if f"{name} ".encode() in b"".join(sent)]

    monkeypatch.setattr(Gateway, "call", deliver)
    assert announce(first=1, second=1) == ["first", "second"]
    assert announce(first=1, second=2, third=1) == ["second", "third"]
    assert announce(first=1, third=1) == []
    for method, nothing in (("publish", RoutingTable()), ("offer", Catalogue())):
        failing = mock.patch.object(real["a"], method, side_effect=UnavailableError("No."))
        with failing, pytest.raises(UnavailableError):
            getattr(gateways, method)(nothing)
        assert announce(first=1, third=1) == ["first", "third"]


def test_a_deployment_is_adopted_though_its_cluster_now_has_too_few_nodes(adopting, caplog):
    assert len(adopting(3)[0].addresses) == 2
    assert "The rest will start when it has more" in caplog.text


def test_gateways_beyond_the_count_serve_until_the_start_has_succeeded(adopting):
    gateways, (on_a, _), stopped = adopting(1)
    assert not stopped
    gateways.stop_surplus()
    assert [each is on_a for each in stopped] == [True]
