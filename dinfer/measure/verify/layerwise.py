"""Compares each layer on the same inputs: those that the trusted side computed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from dinfer.compiler.planner import Plan
from dinfer.errors import Error, brief, from_code
from dinfer.ir.graph import Array, Graph
from dinfer.measure.verify.bounds import Bounds, result_info
from dinfer.measure.verify.difference import difference
from dinfer.measure.verify.probes import Probe, split_into_probes, with_state_as_inputs
from dinfer.measure.verify.report import NO_INPUTS, Evidence, LayerResult, TensorResult
from dinfer.measure.verify.sides import FAILURES, Outcome, Side, homes, outcome_of

Progress: TypeAlias = Callable[[int, int], None]
"""Is told how many layers are done, and of how many."""


def compare_layers(
    graph: Graph, inputs: Mapping[str, Array], tested: Side, trusted: Side, bounds: Bounds, progress: Progress
) -> Iterator[tuple[LayerResult, Evidence | None]]:
    """One layer is loaded at a time, and a value is dropped after its last reader."""
    graph, initial = with_state_as_inputs(graph)
    probes = split_into_probes(graph)
    readers = Counter(name for probe in probes for name in probe.graph.inputs)
    values = {**inputs, **initial}
    for done, probe in enumerate(probes):
        progress(done, len(probes))
        try:
            result, evidence = _compare(probe, values, tested.plain(), trusted, bounds)
        except Error as error:
            raise from_code(error.code, f"At the layer {probe.layer.name!r}: {error}") from error
        yield result, evidence
        values.update(evidence.expected if evidence else {})
        readers.subtract(probe.graph.inputs)
        for name in (*probe.graph.inputs, *probe.graph.outputs):
            if not readers[name]:
                values.pop(name, None)


def _compare(
    probe: Probe, values: Mapping[str, Array], tested: Side, trusted: Side, bounds: Bounds
) -> tuple[LayerResult, Evidence | None]:
    result = LayerResult(probe.layer, tuple(x for x in probe.graph.layers if x is not probe.layer))
    if not probe.graph.outputs:
        return replace(result, skipped="it gives no tensor of a type that NumPy has"), None
    if any(name not in values for name in probe.graph.inputs):
        return replace(result, skipped=NO_INPUTS), None
    inputs = {name: values[name] for name in probe.graph.inputs}
    graph = probe.graph_for(inputs)
    try:
        expected = trusted.run(graph, inputs)
    except FAILURES as error:
        return replace(result, skipped=f"it fails alone on {trusted.backends[0]}: {brief(error, 400)}"), None

    evidence = Evidence(graph, inputs, expected.outputs, None)
    try:
        with tested.load(graph) as model:
            ours, theirs = homes(model.plan), homes(expected.plan)
            apart = [x.name for x in (probe.layer, *probe.own) if ours.get(x.name) != theirs.get(x.name)]
            if not apart:
                return replace(result, skipped=_why_together(probe, model.plan, expected.plan)), evidence
            result = replace(result, backend=ours.get(apart[0]), against=theirs.get(apart[0]))
            actual = outcome_of(model, inputs)
    except FAILURES as error:
        return replace(result, failure=brief(error, 600)), evidence
    return _judge(result, graph, actual, expected, bounds), replace(evidence, actual=actual.outputs)


def _judge(
    result: LayerResult, graph: Graph, actual: Outcome, expected: Outcome, bounds: Bounds
) -> LayerResult:
    if actual.varying or expected.varying:
        backend = result.against if expected.varying else result.backend
        return replace(result, skipped=f"it is random: its answer on {backend} changes from run to run")
    if all(_is_all_nan(array) for side in (actual, expected) for array in side.outputs.values()):
        return replace(result, skipped="both sides give only NaN for these inputs")
    tolerance = bounds.for_layer(graph)
    tensors = tuple(
        TensorResult(name, difference(actual.outputs[name], array, result_info(graph, name)), tolerance)
        for name, array in expected.outputs.items()
    )
    return replace(result, tensors=tensors)


def _why_together(probe: Probe, ours: Plan, theirs: Plan) -> str:
    refusals = {**ours.refusals.get(probe.layer.name, {}), **theirs.refusals.get(probe.layer.name, {})}
    reasons = [f"{backend} refuses it: {reason}" for backend, reason in refusals.items()]
    return "; ".join(reasons) or f"both sides run it on {homes(ours).get(probe.layer.name)}"


def _is_all_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array).all())
