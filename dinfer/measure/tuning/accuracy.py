"""Whether a faster candidate's answers are good enough."""

from collections.abc import Iterable, Sequence

from dinfer.formatting import shortened
from dinfer.ir.graph import Graph
from dinfer.measure.tuning.bench import Tensors
from dinfer.measure.verify.bounds import result_info
from dinfer.measure.verify.difference import USUAL, Difference, Tolerance, difference

# "About as close" as the format's own engine. One largest error is a noisier figure than the mean of all.
_LARGEST_FACTOR, _RMSE_FACTOR = 2.0, 1.5


def inaccuracy(
    graph: Graph,
    names: Iterable[str],
    candidate: Sequence[Tensors],
    own: Sequence[Tensors],
    judge: Sequence[Tensors],
    tolerance: float | None,
) -> str:
    """Why the candidate's values of these tensors will not do, if so. Each side has every sample's."""
    allowed = [USUAL] if tolerance is None else [USUAL, Tolerance(tolerance, steps=None)]
    for name in names:
        info = result_info(graph, name)
        if info.dtype is None:
            return f"{shortened(name)!r} is no tensor, so it cannot be checked"
        theirs, ours = (
            [difference(got[name], want[name], info) for got, want in zip(side, judge, strict=True)]
            for side in (candidate, own)
        )
        if all(any(bound.admits(found) for bound in allowed) for found in theirs) or _as_close(theirs, ours):
            continue
        worst, usual = (
            max(side, key=lambda found: (bool(found.mismatch), found.largest)) for side in (theirs, ours)
        )
        ratio = (
            f"; the RMSE is {_rmse(theirs) / _rmse(ours):.2g} times that"
            if _rmse(ours) and not worst.mismatch
            else ""
        )
        own_error = f"is off by {usual.unquoted}" if usual.differing else "is exact"
        off = f"{shortened(name)!r} is off by {worst.unquoted}"
        return f"{off}, where the format's own engine {own_error}{ratio}"
    return ""


def _as_close(theirs: Sequence[Difference], ours: Sequence[Difference]) -> bool:
    largest = [max(found.largest for found in side) for side in (theirs, ours)]
    return (
        all(their.mismatch in (None, our.mismatch) for their, our in zip(theirs, ours, strict=True))
        and largest[0] <= _LARGEST_FACTOR * largest[1]
        and _rmse(theirs) <= _RMSE_FACTOR * _rmse(ours)
    )


def _rmse(found: Sequence[Difference]) -> float:
    return float((sum(each.rmse**2 for each in found) / len(found)) ** 0.5)
