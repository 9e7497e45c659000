"""The policy against simulated replicas, on a moved clock."""

import itertools
import random

import pytest

from dinfer.serving.coordinator.scaling.policy import Pace, ScalingPolicy, StageLoad

PACE = Pace()
HOUR = 3600


def simulate(offered, seconds, least=1, most=8, start_seconds=3.0, room=None, clients=64, batched=False):
    """`offered(now)` is the load, in busy replicas. Gives (time, replicas, wanted) at each sample."""
    policy = ScalingPolicy(least, most, least, 0.0, PACE)
    replicas, backlog, asked_at, history = least, 0.0, None, []
    for tick in range(1, int(seconds / PACE.sample)):
        now = tick * PACE.sample
        work = backlog + offered(now)
        busy = min(work, replicas, clients)
        backlog = min(work - busy, clients - busy)
        requests = round(busy + backlog + 0.49)
        queue = 0 if batched else backlog / replicas
        wanted = policy.observe(now, StageLoad(PACE.sample, replicas, busy / replicas, queue, requests), room)
        asked_at = (asked_at or now) if wanted > replicas else None
        if wanted < replicas or (asked_at and now - asked_at >= start_seconds):
            replicas, asked_at = wanted, None
        history.append((now, replicas, wanted))
    return history


def changes(history):
    return [
        (now, count) for (_, before, _), (now, count, _) in itertools.pairwise(history) if count != before
    ]


def test_it_grows_in_seconds_and_shrinks_in_minutes_one_at_a_time():
    steps = changes(simulate(lambda now: 5 if now < 50 else 0, 400))
    assert [count for _, count in steps] == [2, 4, 8, 7, 6, 5, 4, 3, 2, 1]
    assert steps[2][0] < 20
    assert min(now for now, count in steps[3:] if count < 5) > 50 + PACE.down - PACE.up
    assert all(later - earlier >= PACE.step for (earlier, _), (later, _) in itertools.pairwise(steps[3:]))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("load", [0.3, 0.5, 0.69, 0.7, 0.99, 1.0, 1.01, 1.4, 1.5, 2.0, 2.1, 3.5, 20])
def test_a_steady_load_settles_even_on_a_threshold(load, batched):
    noise = random.Random(0)
    history = simulate(lambda _: load * noise.uniform(0.8, 1.2), HOUR, batched=batched)
    assert len([now for now, _ in changes(history) if now > 300]) <= 1
    assert min(load, 8) <= history[-1][1] <= 2 * load + 2


@pytest.mark.parametrize("period", [10, 45, 90, 150])
def test_bursts_end_up_keeping_their_replicas(period):
    history = simulate(lambda now: 3 if now % period < 8 else 0, HOUR, clients=8)
    assert not [now for now, _ in changes(history) if now > HOUR / 4]
    assert history[-1][1] >= 3


def test_rare_bursts_do_not():
    history = simulate(lambda now: 3 if now % 900 < 20 else 0, HOUR, clients=8)
    assert {count for now, count, _ in history if now % 900 > 200} == {1}


def test_a_moment_of_load_changes_nothing():
    assert not changes(simulate(lambda now: 2 if now % 30 < 0.5 else 0.1, 600))


@pytest.mark.parametrize("clients", [1, 3])
def test_there_are_no_more_replicas_than_requests(clients):
    assert max(count for _, count, _ in simulate(lambda _: 100, 600, clients=clients)) == clients


def test_a_queue_at_replicas_whose_engines_have_little_to_do_counts_too():
    policy = ScalingPolicy(1, 8, 1, 0.0, PACE)
    assert [policy.observe(now / 2, StageLoad(0.5, 1, 0.2, 6.0, 8)) for now in range(4)] == [1, 1, 1, 2]


def test_it_keeps_to_its_range_and_to_the_room():
    assert {count for _, count, _ in simulate(lambda now: 50 * (now < 60), 400, least=2, most=3)} == {2, 3}
    assert max(wanted for _, _, wanted in simulate(lambda _: 50, 100, room=3)) == 3
    assert {wanted for _, _, wanted in simulate(lambda _: 50, 100, least=2, room=0)} == {2}


def test_demand_that_is_never_met_stays_while_the_load_does():
    history = simulate(lambda now: 5 * (now < 600), 700, start_seconds=HOUR, clients=8)
    assert {wanted for now, _, wanted in history if 3 < now < 600 + PACE.withdraw} == {2}
    assert history[-1][1:] == (1, 1)
