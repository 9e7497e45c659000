"""Admission, the retry budget and quarantine, on a clock that the test moves."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import dinfer
from dinfer.gateway.admission import Admission
from dinfer.gateway.quarantine import Quarantine
from dinfer.runtime.driver import Job
from dinfer.runtime.retry import RetryBudget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


def test_the_queue_is_bounded_in_count_and_in_bytes():
    admission = Admission(max_requests=2, max_bytes=100)
    large = admission.enter("m", 150, 1, None)  # alone, any request that passed the size limit is taken
    with pytest.raises(dinfer.Error, match="100 bytes"):
        admission.enter("m", 1, 1, None)
    admission.leave(large, typical=False)
    admission.enter("m", 1, 1, None)
    admission.enter("other", 1, 1, None)
    with pytest.raises(dinfer.Error, match="2 requests"):
        admission.enter("m", 1, 1, None)


def test_a_request_that_would_expire_in_the_queue_is_refused(clock):
    admission = Admission(1000, 1000)
    for _ in range(16):
        ticket = admission.enter("m", 0, 1, None)
        clock.now += 0.125
        admission.leave(ticket, typical=True)
    for _ in range(5):
        admission.enter("m", 0, 1, clock.now + 1)
    with pytest.raises(dinfer.Error, match=r"about 0\.75 s"):
        admission.enter("m", 0, 1, clock.now + 1)
    admission.enter("m", 0, 1, clock.now + 2)


def test_retries_are_paid_for_by_successes_and_by_time(clock):
    budget = RetryBudget()
    assert sum(budget.spend() for _ in range(500)) == 100
    budget.succeeded()
    clock.now += 1
    assert sum(budget.spend() for _ in range(500)) == 11


def job(value, model="m"):
    return Job(SimpleNamespace(name=model, plan_id=model), {"x": np.float32([value])}, ())


def crash(quarantine, clock, *jobs):
    for each in jobs:
        quarantine.check(each)
        each.crashed_attempts.add(len(each.crashed_attempts))
    quarantine.worker_lost(jobs)
    clock.now += 1


def test_inputs_that_were_only_unlucky_go_free(clock):
    quarantine = Quarantine(run_probe=pytest.fail)
    for _ in range(10):
        crash(quarantine, clock, *(job(1) for _ in range(6)))  # a whole node at once
        crash(quarantine, clock, job(1))
        quarantine.check(job(1))
        quarantine.succeeded(job(1), size=4)


def test_bad_inputs_are_barred_and_the_model_only_if_a_good_one_crashes_too(clock):
    probes = []
    quarantine = Quarantine(probes.append)
    quarantine.succeeded(job(1), size=4)
    for bad in map(job, range(2, 8)):
        crash(quarantine, clock, bad)
        crash(quarantine, clock, bad)
        with pytest.raises(dinfer.Error, match="This request is quarantined"):
            quarantine.check(bad)
    crash(quarantine, clock, probes[-1])
    crash(quarantine, clock, probes[-1])
    with pytest.raises(dinfer.Error, match="'m' is quarantined"):
        quarantine.check(job(9))
    quarantine.check(job(2, "other"))
    clock.now += 60
    quarantine.check(job(2))
