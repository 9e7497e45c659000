"""Which worker each replica gets, and which the router then takes."""

from collections import Counter
from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from dinfer.backend.registry import BackendChoice
from dinfer.serving.coordinator.placement.assignment import Tenancy, Want, choose_seats, fit_together
from dinfer.serving.coordinator.placement.resources import Order, covers, less, plus

PLAIN = Order(BackendChoice("litert", "litert"))
CUDA = Order(BackendChoice("cuda", "cuda"), {"GPU": 1})
ONE_NODE = {"a": {"CPU": 16}}


@dataclass(eq=False)
class Seat:
    order: Order
    node: str = "a"
    tenancies: tuple = ()


def want(order=PLAIN, stage=0, size=0, limit=None, **more):
    return Want(order, Tenancy("model", stage, size, limit), **more)


def large(order, size):
    return replace(order, reserved={"memory": size})


def nodes_of(seating):
    return [[seat.node for seat in stage] for stage in seating.stages]


def test_a_worker_is_shared_while_the_sum_fits_every_limit():
    seat = Seat(PLAIN, tenancies=(Tenancy("other", 0, 60, 100),))
    assert choose_seats([want(size=40, limit=100)], [seat], ONE_NODE).stages == [[seat]]
    for too_much in (want(size=41, limit=100), want(size=41, limit=1000), want(size=30, limit=80)):
        assert choose_seats([too_much], [seat], ONE_NODE).stages == [[PLAIN]]


def test_each_stage_of_a_new_version_goes_where_its_weights_are():
    first, second = (Seat(PLAIN, tenancies=(Tenancy("model", stage),)) for stage in (0, 1))
    seats = [Seat(PLAIN), second, first]
    assert choose_seats([want(stage=0), want(stage=1)], seats, ONE_NODE).stages == [[first], [second]]


def test_default_replicas_stop_at_the_resources_and_named_ones_are_unmet():
    advisor, free = Seat(CUDA), {"a": {"CPU": 16, "GPU": 0}}
    default = choose_seats([want(CUDA, most=16)], [advisor], free)
    assert (default.stages, default.unmet) == ([[advisor]], [])
    assert choose_seats([want(CUDA, least=3, most=3)], [advisor], free).unmet == [CUDA, CUDA]


def test_every_stage_gets_a_device_before_any_gets_two():
    seating = choose_seats([want(CUDA, stage, most=4) for stage in range(3)], [], {"a": {"GPU": 4}})
    assert (list(map(len, seating.stages)), seating.unmet) == ([2, 1, 1], [])


def test_an_idle_worker_gives_up_its_device_and_a_busy_one_does_not():
    other, free = Order(BackendChoice("trt", "cuda"), {"GPU": 1}), {"a": {"GPU": 0}}
    idle, bystander = Seat(other), Seat(PLAIN)
    seating = choose_seats([want(CUDA)], [bystander, idle], free)
    assert (seating.evicted, seating.unmet) == ([idle], [])
    seating = choose_seats([want(CUDA)], [Seat(other, tenancies=(Tenancy("other", 0),))], free)
    assert (seating.evicted, seating.unmet) == ([], [CUDA])


def test_a_large_stage_goes_to_a_node_with_room_and_not_to_the_advisor():
    free = {"a": {"memory": 10}, "b": {"memory": 100}}
    seating = choose_seats([want(large(PLAIN, 80), size=80)], [Seat(PLAIN, "a")], free)
    assert nodes_of(seating) == [["b"]]
    both = [want(large(PLAIN, 80), stage, 80) for stage in (0, 1)]
    assert choose_seats(both, [Seat(PLAIN, "a")], free).unmet == [large(PLAIN, 80)]


def test_with_one_device_a_large_stage_replaces_the_advisor_but_joins_another_model():
    free, wanted = {"a": {"memory": 100, "GPU": 0}}, want(large(CUDA, 40), size=40, limit=100)
    seating = choose_seats([wanted], [advisor := Seat(CUDA)], free)
    assert (seating.stages, seating.evicted) == ([[replace(wanted.order, node="a")]], [advisor])
    serving = Seat(large(CUDA, 40), tenancies=(Tenancy("model", 0, 40, 100),))
    assert choose_seats([wanted], [serving], free).stages == [[serving]]


def test_each_replica_is_beside_its_like_in_the_stage_before():
    free = {node: {"CPU": 4} for node in "abc"}
    wants = [want(least=2, most=2), want(stage=1, least=3, most=3, near_previous=True)]
    assert nodes_of(choose_seats(wants, [Seat(PLAIN, "b")], free)) == [["b", "a"], ["b", "a", "b"]]


def test_a_stage_starts_where_its_follower_can_and_a_follower_goes_elsewhere_if_it_must():
    free = {"a": {"CPU": 4}, "b": {"CPU": 4, "GPU": 1}}
    wants = [want(), want(CUDA, 1, near_previous=True)]
    assert nodes_of(choose_seats(wants, [], free)) == [["b"], ["b"]]
    assert nodes_of(choose_seats(wants, [Seat(PLAIN, "a")], free)) == [["a"], ["b"]]


sizes = st.integers(0, 100)
orders = st.builds(large, st.sampled_from([PLAIN, CUDA]), sizes)
tenancies = st.builds(Tenancy, st.sampled_from(["model", "other"]), st.integers(0, 2), sizes, st.just(100))


@given(
    st.lists(
        st.builds(Want, orders, tenancies, st.integers(1, 2), st.integers(2, 4), st.booleans()), max_size=3
    ),
    st.lists(st.builds(Seat, orders, st.sampled_from("ab"), st.lists(tenancies, max_size=1)), max_size=4),
    st.fixed_dictionaries(
        {n: st.fixed_dictionaries({"GPU": st.integers(0, 2), "memory": sizes}) for n in "ab"}
    ),
)
def test_no_worker_or_node_is_overfilled(wants, seats, free):
    seating, left = choose_seats(wants, seats, free), dict(free)
    used = Counter(seating.evicted)
    for seat in seating.evicted:
        assert not seat.tenancies
        left[seat.node] = plus(left[seat.node], seat.order.resources)
    for wanted, found in zip(wants, seating.stages, strict=True):
        assert wanted.least <= len(found) <= wanted.most
        for seat in found:
            if isinstance(seat, Seat):
                used[seat] += 1
                assert seat.order.needs == wanted.order.needs
                assert fit_together([*seat.tenancies, wanted.tenancy])
            elif seat.node:
                left[seat.node] = less(left[seat.node], seat.resources)
            else:
                assert seat in seating.unmet
    assert set(used.values()) <= {1}
    assert all(covers(amounts, {"GPU": 0, "memory": 0}) for amounts in left.values())
