"""Which worker each replica gets, and which the router then takes."""

from collections import Counter
from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from dinfer.backend.registry import BackendChoice
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, Usage, assign, fit_together
from dinfer.serving.coordinator.placement.resources import WorkerSpec, covers, less, plus

PLAIN = WorkerSpec(BackendChoice("litert", "litert"))
CUDA = WorkerSpec(BackendChoice("cuda", "cuda"), {"GPU": 1})
ONE_NODE = {"a": {"CPU": 16}}


@dataclass(eq=False)
class Worker:
    spec: WorkerSpec
    node: str = "a"
    usages: tuple = ()


def want(spec=PLAIN, stage=0, size=0, limit=None, **more):
    return PlacementRequest(spec, Usage("model", stage, size, limit), **more)


def large(spec, size):
    return replace(spec, reserved={"memory": size})


def nodes_of(assignment):
    return [[worker.node for worker in stage] for stage in assignment.stages]


def test_a_worker_is_shared_while_the_sum_fits_every_limit():
    worker = Worker(PLAIN, usages=(Usage("other", 0, 60, 100),))
    assert assign([want(size=40, limit=100)], [worker], ONE_NODE).stages == [[worker]]
    for too_much in (want(size=41, limit=100), want(size=41, limit=1000), want(size=30, limit=80)):
        assert assign([too_much], [worker], ONE_NODE).stages == [[PLAIN]]


def test_each_stage_of_a_new_version_goes_where_its_weights_are():
    first, second = (Worker(PLAIN, usages=(Usage("model", stage),)) for stage in (0, 1))
    workers = [Worker(PLAIN), second, first]
    assert assign([want(stage=0), want(stage=1)], workers, ONE_NODE).stages == [[first], [second]]


def test_default_replicas_stop_at_the_resources_and_named_ones_are_unmet():
    advisor, free = Worker(CUDA), {"a": {"CPU": 16, "GPU": 0}}
    default = assign([want(CUDA, most=16)], [advisor], free)
    assert (default.stages, default.unmet) == ([[advisor]], [])
    assert assign([want(CUDA, least=3, most=3)], [advisor], free).unmet == [CUDA, CUDA]


def test_every_stage_gets_a_device_before_any_gets_two():
    assignment = assign([want(CUDA, stage, most=4) for stage in range(3)], [], {"a": {"GPU": 4}})
    assert (list(map(len, assignment.stages)), assignment.unmet) == ([2, 1, 1], [])


def test_an_idle_worker_gives_up_its_device_and_a_busy_one_does_not():
    other, free = WorkerSpec(BackendChoice("trt", "cuda"), {"GPU": 1}), {"a": {"GPU": 0}}
    idle, bystander = Worker(other), Worker(PLAIN)
    assignment = assign([want(CUDA)], [bystander, idle], free)
    assert (assignment.evicted, assignment.unmet) == ([idle], [])
    assignment = assign([want(CUDA)], [Worker(other, usages=(Usage("other", 0),))], free)
    assert (assignment.evicted, assignment.unmet) == ([], [CUDA])


def test_a_large_stage_goes_to_a_node_with_room_and_not_to_the_advisor():
    free = {"a": {"memory": 10}, "b": {"memory": 100}}
    assignment = assign([want(large(PLAIN, 80), size=80)], [Worker(PLAIN, "a")], free)
    assert nodes_of(assignment) == [["b"]]
    both = [want(large(PLAIN, 80), stage, 80) for stage in (0, 1)]
    assert assign(both, [Worker(PLAIN, "a")], free).unmet == [large(PLAIN, 80)]


def test_with_one_device_a_large_stage_replaces_the_advisor_but_joins_another_model():
    free, wanted = {"a": {"memory": 100, "GPU": 0}}, want(large(CUDA, 40), size=40, limit=100)
    assignment = assign([wanted], [advisor := Worker(CUDA)], free)
    assert (assignment.stages, assignment.evicted) == ([[replace(wanted.worker, node="a")]], [advisor])
    serving = Worker(large(CUDA, 40), usages=(Usage("model", 0, 40, 100),))
    assert assign([wanted], [serving], free).stages == [[serving]]


def test_each_replica_is_beside_its_like_in_the_stage_before():
    free = {node: {"CPU": 4} for node in "abc"}
    wants = [want(least=2, most=2), want(stage=1, least=3, most=3, near_previous=True)]
    assert nodes_of(assign(wants, [Worker(PLAIN, "b")], free)) == [["b", "a"], ["b", "a", "b"]]


def test_a_stage_starts_where_its_follower_can_and_a_follower_goes_elsewhere_if_it_must():
    free = {"a": {"CPU": 4}, "b": {"CPU": 4, "GPU": 1}}
    wants = [want(), want(CUDA, 1, near_previous=True)]
    assert nodes_of(assign(wants, [], free)) == [["b"], ["b"]]
    assert nodes_of(assign(wants, [Worker(PLAIN, "a")], free)) == [["a"], ["b"]]


sizes = st.integers(0, 100)
specs = st.builds(large, st.sampled_from([PLAIN, CUDA]), sizes)
usages = st.builds(Usage, st.sampled_from(["model", "other"]), st.integers(0, 2), sizes, st.just(100))


@given(
    st.lists(
        st.builds(PlacementRequest, specs, usages, st.integers(1, 2), st.integers(2, 4), st.booleans()),
        max_size=3,
    ),
    st.lists(st.builds(Worker, specs, st.sampled_from("ab"), st.lists(usages, max_size=1)), max_size=4),
    st.fixed_dictionaries(
        {n: st.fixed_dictionaries({"GPU": st.integers(0, 2), "memory": sizes}) for n in "ab"}
    ),
)
def test_no_worker_or_node_is_overfilled(wants, workers, free):
    assignment, left = assign(wants, workers, free), dict(free)
    used = Counter(assignment.evicted)
    for worker in assignment.evicted:
        assert not worker.usages
        left[worker.node] = plus(left[worker.node], worker.spec.resources)
    for wanted, found in zip(wants, assignment.stages, strict=True):
        assert wanted.least <= len(found) <= wanted.most
        for worker in found:
            if isinstance(worker, Worker):
                used[worker] += 1
                assert worker.spec.needs == wanted.worker.needs
                assert fit_together([*worker.usages, wanted.usage])
            elif worker.node:
                left[worker.node] = less(left[worker.node], worker.resources)
            else:
                assert worker in assignment.unmet
    assert set(used.values()) <= {1}
    assert all(covers(amounts, {"GPU": 0, "memory": 0}) for amounts in left.values())
