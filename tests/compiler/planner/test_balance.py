"""The choices over a chain, against trying every one."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from dinfer.compiler.planner.cuts.balance import balance, fastest_chain

TIMES = st.integers(0, 20)  # whole numbers, so that sums are exact


def rows(element, count):
    return st.lists(element, min_size=count, max_size=count)


@settings(max_examples=150)
@given(st.data(), st.integers(1, 6), st.none() | st.integers(1, 4))
def test_the_fastest_chain(data, count, most):
    times = data.draw(rows(st.dictionaries(st.sampled_from("abc"), TIMES, min_size=1), count))
    switches = data.draw(rows(TIMES, count))

    def cost(chain):
        changes = [index for index in range(1, count) if chain[index] != chain[index - 1]]
        if not chain or len(changes) >= (most or count):
            return math.inf
        return sum(times[i][name] for i, name in enumerate(chain)) + sum(switches[i] for i in changes)

    found = fastest_chain(times, switches, most)
    assert (cost(found) if found else math.inf) == min(map(cost, itertools.product(*times)))


@settings(max_examples=150)
@given(st.data(), st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_the_best_cuts(data, count, lanes, may_skip):
    times = data.draw(rows(rows(TIMES | TIMES | TIMES | st.just(math.inf), count), lanes))
    cuts, room = data.draw(rows(TIMES, count)), data.draw(rows(st.integers(1, 6), lanes))
    edge = [0, *cuts[1:], 0]

    def lane_time(lane, start, end):
        if start == end:
            return 0 if may_skip else math.inf
        return (
            edge[start] + sum(times[lane][start:end]) + edge[end] if end - start <= room[lane] else math.inf
        )

    def slowest(ends):
        return max(lane_time(lane, *row) for lane, row in enumerate(itertools.pairwise([0, *ends])))

    every = itertools.combinations_with_replacement(range(count + 1), lanes - 1)
    best = min(slowest([*ends, count]) for ends in every)
    found, ends = balance(times, cuts, lambda lane, start, end: end - start <= room[lane], may_skip)
    assert found == best
    assert (slowest(ends), ends[-1]) == (best, count) if ends else best == math.inf
