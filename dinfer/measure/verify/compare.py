"""The whole comparison: the model end to end, then layer by layer."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from dinfer.errors import InputError, UsageError, brief
from dinfer.ir.graph import Array, Graph
from dinfer.measure.verify.bounds import Bounds, result_info
from dinfer.measure.verify.difference import Difference, Tolerance, difference
from dinfer.measure.verify.layerwise import Progress, compare_layers
from dinfer.measure.verify.report import Evidence, LayerResult, Report, TensorResult
from dinfer.measure.verify.sides import FAILURES, Outcome, Side, outcome_of
from dinfer.runtime.advisors import BackendAbsent


def compare(
    graph: Graph,
    inputs: Mapping[str, Array],
    expected: Outcome,
    tested: Side,
    trusted: Side,
    bounds: Bounds,
    progress: Progress = lambda _done, _total: None,
) -> Report:
    """`expected` is the trusted side's run of the model as the file has it.

    The tested side runs it optimized and cut, so a fault in either step shows in the outputs.
    """
    actual = uncut = failure = None
    try:
        actual = tested.run(graph, inputs)
        if tested.settings.stages and len(actual.plan.stages) > 1:
            uncut = tested.uncut().run(graph, inputs)
    except BackendAbsent:
        raise  # no layer is to blame
    except FAILURES as error:
        failure = brief(error, 600)

    layers: list[LayerResult] = []
    first: Evidence | None = None
    if tested.backends != trusted.backends:
        planned = (actual or expected).plan.graph
        for layer, evidence in compare_layers(planned, inputs, tested, trusted, bounds, progress):
            layers.append(layer)
            first = first or (evidence if layer.used > 1 else None)

    outputs, cut = [], []
    if actual is not None:
        whole, identical = actual.plan.graph, _are_identical(layers)
        outputs = _compare_outputs(actual, expected, lambda found: bounds.for_output(whole, found, identical))
        if all(stage.backend != tested.backends[0] for stage in actual.plan.stages):
            reason = f"{tested.backends[0]} has no layer in the plan"
            outputs = [TensorResult(tensor.name, None, None, reason) for tensor in outputs]
        if uncut is not None and len(uncut.plan.stages) < len(actual.plan.stages):
            cut = _compare_outputs(actual, uncut, bounds.for_cut)
    stages = len(actual.plan.stages) if actual else None
    return Report(tested.backends, trusted.backends, layers, outputs, cut, stages, failure, first)


def check_sides_differ(tested: Side, trusted: Side) -> None:
    name = tested.backends[0]
    is_cut_check = tested.backends == trusted.backends and (tested.settings.stages or 1) > 1
    if name == trusted.backends[0] and not is_cut_check:
        raise UsageError(
            f"Both sides would run on {name!r}. Name another with -c or --against (other={name} is a second "
            f"instance, in this process), or check a cut with --stages."
        )


def first_valid(
    graph: Graph, candidates: Iterable[Mapping[str, Array]], trusted: Side
) -> tuple[Mapping[str, Array], Outcome]:
    """The first inputs on which the model gives no NaN, or else the first on which it runs at all."""
    runnable, problem = None, None
    with trusted.load(graph) as model:
        for inputs in candidates:
            try:
                outcome = outcome_of(model, inputs)
            except FAILURES as error:
                problem = problem or error
                continue
            arrays = (array for array in outcome.outputs.values() if isinstance(array, np.ndarray))
            if not any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
                return inputs, outcome
            runnable = runnable or (inputs, outcome)
    if runnable is None:
        raise InputError(f"The model does not run on {trusted.backends[0]} with these inputs: {problem}")
    return runnable


def _are_identical(layers: list[LayerResult]) -> bool:
    found = [tensor.difference for layer in layers for tensor in layer.tensors]
    return bool(found) and not any(each is None or each.differing or each.mismatch for each in found)


def _compare_outputs(
    actual: Outcome, expected: Outcome, tolerance_for: Callable[[Difference], Tolerance | None]
) -> list[TensorResult]:
    results = []
    for name, want in expected.outputs.items():
        got = actual.outputs[name]
        if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
            results.append(TensorResult(name, None, None, "it is not a tensor"))
        elif name in actual.varying | expected.varying:
            results.append(TensorResult(name, None, None, "it is random"))
        else:
            found = difference(got, want, result_info(expected.plan.graph, name))
            tolerance = tolerance_for(found)
            reason = None if tolerance else "rounding to integers lets small errors grow"
            results.append(TensorResult(name, found, tolerance, reason))
    return results
