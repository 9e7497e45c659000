"""The coordinator's side of gateways, on a Ray that is made up."""

import pickle
from threading import Event
from types import SimpleNamespace

import pytest

from dinfer.errors import UnavailableError
from dinfer.serving.coordinator.placement.resources import Cluster, Node
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.gateways import GatewayClient, RayGateways
from dinfer.serving.gateway.catalogue import Catalogue, Offer, Policy
from dinfer.serving.gateway.table import Routes, RoutingTable

CLUSTER = Cluster(dict.fromkeys("ab", Node({}, {}, "127.0.0.1:2")))


@pytest.fixture(autouse=True)
def two_nodes(monkeypatch):
    monkeypatch.setattr(actors, "cluster", lambda: CLUSTER)
    monkeypatch.setattr(actors, "own_node", lambda: "b")


def test_a_gateway_is_sent_only_what_has_changed_and_everything_after_a_failure():
    client, gateway = GatewayClient(None, "a", False, None, None), SimpleNamespace(has=(RoutingTable(), None))

    def deliver(_method, changes, cancelled):
        gateway.sent = pickle.dumps(changes)
        gateway.has = pickle.loads(gateway.sent).applied_to(gateway.has)

    def fail(*_, cancelled):
        raise UnavailableError("No.")

    def announce(**workers):
        """Gives the models whose routes or offers were sent."""
        table = RoutingTable(plans={name: Routes(f"{name} wiring", [[w]]) for name, w in workers.items()})
        catalogue = Catalogue(
            [Offer(name, Policy(), notes=(f"{name} on {w}",)) for name, w in workers.items()]
        )
        client.update(table, catalogue, Event())
        assert gateway.has == (table, catalogue)
        return [name for name in workers if f"{name} ".encode() in gateway.sent]

    client.call = deliver
    assert announce(first=1, second=1) == ["first", "second"]
    assert announce(first=1, second=2, third=1) == ["second", "third"]
    assert announce(first=1, third=1) == []
    client.call = fail
    with pytest.raises(UnavailableError):
        announce(first=1)
    client.call = deliver
    assert announce(first=1, third=1) == ["first", "third"]


def test_a_deployment_is_adopted_though_its_cluster_now_has_too_few_nodes(caplog):
    namespace = SimpleNamespace(nodes=SimpleNamespace(cluster=lambda *_, **__: CLUSTER))
    gateways = RayGateways(namespace, None, "", 3, {})
    assert gateways.nodes() == ["b", "a"]
    gateways.check_room(taken={"a"})
    assert "The rest will start when it has more" in caplog.text
    with pytest.raises(UnavailableError, match="3 gateways, each on its own node, but this Ray has 2"):
        gateways.check_room(taken=set())


def test_a_poll_that_failed_is_made_anew_and_one_that_was_given_up_is_taken_up(monkeypatch):
    calls, awaited, given_up = iter(range(1, 9)), [], Event()
    monkeypatch.setattr(actors, "submit", lambda *_: next(calls))

    def answer(call, *_):
        awaited.append(call)
        raise actors.ActorLost("It cannot be reached.")

    monkeypatch.setattr(actors, "answer", answer)
    client = GatewayClient(None, "a", False, None, None)
    given_up.set()
    for event in (Event(), given_up, Event(), Event()):
        with pytest.raises(UnavailableError):
            client.poll(1, event)
    assert awaited == [1, 2, 2, 3]
