import random
from collections import Counter

from dinfer.gateway.table import RoutingTable
from dinfer.runtime.router import Router


def router_over(*workers):
    """A worker's machine is its first letter."""
    router = Router(workers)
    router.locate({worker: worker[0] for worker in workers})
    return router


def test_routes_keep_to_one_machine():
    router = router_over("a0", "b0", "b1", "a1")
    routes = Counter(router.open_route([("a0", "b0"), ("b1", "a1")]) for _ in range(10))
    assert routes == {("a0", "a1"): 5, ("b0", "b1"): 5}


def test_a_route_leaves_the_machine_for_a_worker_that_is_clearly_less_busy_or_healthier():
    router, replicas = router_over("a0", "b1", "a1"), [("a0",), ("b1", "a1")]
    assert [router.open_route(replicas)[1] for _ in range(3)] == ["a1", "a1", "b1"]
    assert 40 <= [router.open_route(replicas)[1] for _ in range(100)].count("b1") < 50
    router = router_over("a0", "b1", "a1")
    assert router.open_route(replicas, tried=["a1"])[1] == "b1"
    router.avoid("a1", 60)
    assert router.open_route(replicas)[1] == "b1"


def first_choices_of_many_gateways(machine):
    workers = [f"w{index}" for index in range(8)]
    routers = [Router(workers) for _ in range(400)]
    table = RoutingTable(workers={worker: f"{machine}:{9000 + n}" for n, worker in enumerate(workers)})
    for router in routers:
        router.locate(table.machines, table.is_for_a_cluster)
    return Counter(router.open_route([workers]) for router in routers)


def test_gateways_of_a_cluster_do_not_all_pick_the_same_idle_worker(monkeypatch):
    monkeypatch.setattr("dinfer.runtime.router.random", random.Random(0))
    chosen = first_choices_of_many_gateways("198.18.0.2")
    assert len(chosen) == 8
    assert max(chosen.values()) < 75


def test_an_embedded_gateway_keeps_to_the_worker_whose_caches_are_warm():
    assert first_choices_of_many_gateways("127.0.0.1") == {("w0",): 400}
