from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from dinfer.backend.registry import BackendChoice
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, Usage, assign
from dinfer.serving.coordinator.placement.resources import Cluster, Node, WorkerSpec
from dinfer.serving.coordinator.placement.spreading import best_move, homes_for

PLAIN = WorkerSpec(BackendChoice("mock", "mock"))
ROOMY = Node({"CPU": 2}, {"CPU": 2})


@dataclass(eq=False)
class Worker:
    node: str
    stage: int = 0
    spec: WorkerSpec = PLAIN

    @property
    def usages(self):
        return (Usage("model", self.stage),)


def cluster(names, **more):
    return Cluster(dict.fromkeys(names, ROOMY), **more)


def test_a_stage_s_replicas_start_on_different_nodes_that_can_run_them():
    wants = [PlacementRequest(PLAIN, Usage("model", stage), 2, 2) for stage in range(2)]
    assignment = assign(wants, [], dict.fromkeys("abc", ROOMY.free), barred={"mock": ["b"]})
    assert [sorted(spec.node for spec in stage) for stage in assignment.stages] == [["a", "c"], ["a", "c"]]


def home_for(lost, workers, nodes):
    return dict(homes_for([lost], workers, nodes))[lost]


def test_a_successor_stays_on_its_node_or_else_keeps_away_from_its_twin():
    lost, twin, others = Worker("a"), Worker("b"), [Worker("c", 1), Worker("c", 2)]
    assert home_for(lost, [lost, twin, *others], cluster("abc")) == "a"
    assert home_for(lost, [lost, twin, *others], cluster("bc")) == "c"
    assert home_for(lost, [lost, twin], cluster("b", barred={"mock": {"b": "no"}})) == ""


def test_no_worker_moves_to_a_head_with_no_cpu_or_to_a_node_without_its_resources():
    workers = [Worker("a", spec=replace(PLAIN, needs={"npu": 1})) for _ in range(2)]
    nodes = {"a": ROOMY, "b": ROOMY, "head": Node({"npu": 1}, {"npu": 1})}
    assert best_move(workers, workers, Cluster(nodes)) is None
    board = Node({"CPU": 1, "npu": 1}, {"npu": 1})
    assert best_move(workers, workers, Cluster(nodes | {"c": board})) == (workers[0], "c")


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 2)), min_size=1, max_size=10))
def test_moves_come_to_an_end_with_the_replicas_apart_and_the_nodes_even(places):
    workers = [Worker(*place) for place in places]
    for _ in range(2 * len(workers) + 1):
        if not (move := best_move(workers, workers, cluster("abcd"))):
            break
        move[0].node = move[1]
    assert not move
    for group in (workers, *([worker for worker in workers if worker.stage == stage] for stage in range(3))):
        counts = [sum(worker.node == node for worker in group) for node in "abcd"]
        assert max(counts) - min(counts) <= 1
