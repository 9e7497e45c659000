"""Whether a plan gains from joining requests, and up to how many rows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Graph
from dinfer.measure.tuning.segments import SegmentedModel, rows_of
from dinfer.measure.tuning.timing import Outcome, Part, joined, measure_batches
from dinfer.measure.verify.bounds import result_info
from dinfer.measure.verify.difference import USUAL, difference
from dinfer.runtime.signature import Signature, lacks_batch_dimension

_COPIES = (1, 2, 4, 8, 16, 32)
# A smaller gain may be noise, and is not worth the longer wait of a request in a batch.
_CLEAR_GAIN = 1.2
_MOST_OF_THE_GAIN = 0.8
_LARGEST_TENSOR_BYTES = 64 << 20


class BatchChoice(NamedTuple):
    rows: int | None
    note: str


def may_be_batched(graph: Graph) -> bool:
    """Whether its tensors allow it. The proof is another matter."""
    return not (lacks_batch_dimension(Signature(graph)) or get_dialect(graph.dialect).keeps_state(graph))


def choose_batch(model: SegmentedModel, parts: Sequence[Part]) -> BatchChoice:
    """The smallest batch that has most of the best one's gain."""
    sample = model.samples[0]
    if problem := get_dialect(model.graph.dialect).row_independence(model.graph).problem:
        return _off(problem)
    if not (rows := rows_of(sample)):
        return _off("the sample's inputs do not have the same rows")
    outcomes = measure_batches(model.bench, model.budget, parts, sample, _with_room(model, parts))
    model.lost_a_worker |= any(outcome.was_lost for outcome in outcomes.values())
    for copies, outcome in outcomes.items():
        if outcome.error is not None:
            return _off(f"a batch of {copies * rows} fails: {outcome.problem}")
    if len(outcomes) < 2:
        return _off("the model is too slow or too large to time in batches")
    sound = itertools.takewhile(lambda copies: _agrees(model.graph, outcomes, copies), outcomes)
    gains = {copies: copies * outcomes[1].seconds / outcomes[copies].seconds for copies in sound}
    if len(gains) < 2:
        return _off("a batch changes the answers by more than rounding")
    measured = ", ".join(f"{gain:.2f}× at {copies * rows}" for copies, gain in gains.items() if copies > 1)
    if (best := max(gains.values())) < _CLEAR_GAIN:
        return _off(f"it gains too little ({measured} rows)")
    enough = max(1 + _MOST_OF_THE_GAIN * (best - 1), _CLEAR_GAIN)
    size = rows * next(copies for copies, gain in gains.items() if gain >= enough)
    return BatchChoice(
        size,
        f"Waiting requests are joined into batches of up to {size} rows, the fewest that give most of the "
        f"gain ({measured} rows). --max-batch overrides that, and 1 turns it off.",
    )


def _off(reason: str) -> BatchChoice:
    return BatchChoice(None, f"Batching is left off, since {reason.rstrip('.')}.")


def _with_room(model: SegmentedModel, parts: Sequence[Part]) -> list[int]:
    """The batches for which the workers surely have the memory. The plan allows for only one request."""
    room, sizes, graph = model.planner.room, model.planner.costs.bytes, model.graph
    largest = max(sizes[name] for name in (*graph.inputs, *graph.producers))
    most = _LARGEST_TENSOR_BYTES / largest if largest else math.inf
    return [
        n for n in _COPIES if n <= most and all(room.is_roomy(part.backend, requests=n) for part in parts)
    ]


def _agrees(graph: Graph, outcomes: Mapping[int, Outcome], copies: int) -> bool:
    """An engine has other kernels for other sizes, and the backend search checked only the sample's."""
    alone, batch = outcomes[1].values[0], outcomes[copies].values[0]
    expected = joined({name: alone[name] for name in graph.outputs if name in alone}, copies)
    return all(
        USUAL.admits(difference(batch[name], array, result_info(graph, name)))
        for name, array in expected.items()
    )
