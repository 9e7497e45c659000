from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from dinfer.backend.registry import BackendChoice
from dinfer.serving.coordinator.placement.assignment import Tenancy, Want, choose_seats
from dinfer.serving.coordinator.placement.resources import Cluster, Node, Order
from dinfer.serving.coordinator.placement.spreading import best_move, home_for

PLAIN = Order(BackendChoice("mock", "mock"))
ROOMY = Node({"CPU": 2}, {"CPU": 2})


@dataclass(eq=False)
class Seat:
    node: str
    stage: int = 0
    order: Order = PLAIN

    @property
    def tenancies(self):
        return (Tenancy("model", self.stage),)


def cluster(names, **more):
    return Cluster(dict.fromkeys(names, ROOMY), **more)


def test_a_stage_s_replicas_start_on_different_nodes_that_can_run_them():
    wants = [Want(PLAIN, Tenancy("model", stage), 2, 2) for stage in range(2)]
    seating = choose_seats(wants, [], dict.fromkeys("abc", ROOMY.free), barred={"mock": ["b"]})
    assert [sorted(order.node for order in stage) for stage in seating.stages] == [["a", "c"], ["a", "c"]]


def test_a_successor_stays_on_its_node_or_else_keeps_away_from_its_twin():
    lost, twin, others = Seat("a"), Seat("b"), [Seat("c", 1), Seat("c", 2)]
    assert home_for(lost, [lost, twin, *others], cluster("abc")) == "a"
    assert home_for(lost, [lost, twin, *others], cluster("bc")) == "c"
    assert home_for(lost, [lost, twin], cluster("b", barred={"mock": {"b": "no"}})) == ""


def test_no_worker_moves_to_a_head_with_no_cpu_or_to_a_node_without_its_resources():
    seats = [Seat("a", order=replace(PLAIN, needs={"npu": 1})) for _ in range(2)]
    nodes = {"a": ROOMY, "b": ROOMY, "head": Node({"npu": 1}, {"npu": 1})}
    assert best_move(seats, seats, Cluster(nodes)) is None
    board = Node({"CPU": 1, "npu": 1}, {"npu": 1})
    assert best_move(seats, seats, Cluster(nodes | {"c": board})) == (seats[0], "c")


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 2)), min_size=1, max_size=10))
def test_moves_come_to_an_end_with_the_replicas_apart_and_the_nodes_even(places):
    seats = [Seat(*place) for place in places]
    for _ in range(2 * len(seats) + 1):
        if not (move := best_move(seats, seats, cluster("abcd"))):
            break
        move[0].node = move[1]
    assert not move
    for group in (seats, *([seat for seat in seats if seat.stage == stage] for stage in range(3))):
        counts = [sum(seat.node == node for seat in group) for node in "abcd"]
        assert max(counts) - min(counts) <= 1
