"""Which layers OpenVINO runs. It is asked, by compiling one layer of each kind."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial

from dinfer.backend import Backend, BackendError, Graph, Layer, LayersFailed, Workload
from dinfer.errors import brief
from dinfer.ir.dialects import get_dialect
from dinfer_workers.backends.checks import dependent_on_values
from dinfer_workers.backends.index_checks import index_operands, with_checked_indices
from dinfer_workers.backends.openvino import engine
from dinfer_workers.backends.openvino.hazards import find_hazard, shaped_by_values
from dinfer_workers.backends.openvino.library import ov
from dinfer_workers.backends.openvino.overflow import with_checked_overflow
from dinfer_workers.backends.openvino.workload import OpenVinoWorkload
from dinfer_workers.backends.probing import kind_of


class OpenVinoBackend(Backend):
    summary = f"ONNX and TFLite: what OpenVINO {ov.__version__.partition('-')[0]} compiles for the CPU"
    models_take_turns = False

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        if subgraph.dialect not in ("onnx", "tflite"):
            return {layer.name: "it runs only ONNX and TFLite layers" for layer in subgraph.layers}
        graph = _with_ranks(subgraph)
        shaped = shaped_by_values(graph, dependent_on_values(graph))
        return shaped | _refusals(graph, lambda layer: kind_of(graph, layer, graph.tensors))

    def compile(self, subgraph: Graph) -> Workload:
        # OpenVINO rounds a float16 tensor that it folds, where the format's engine does not.
        wide = get_dialect(subgraph.dialect).patterns.precision.widened(subgraph)
        try:
            indices = {name for layer in subgraph.layers for name in index_operands(layer)}
            compile_graph = partial(OpenVinoWorkload, threads=self.threads, indices=indices)
            # An index that overflowed is not the request's fault, so the inner check is that for overflow.
            return with_checked_indices(wide, partial(with_checked_overflow, compile_graph=compile_graph))
        except Exception as error:
            # A layer may fail on its sizes or values, where another of its kind was accepted.
            if refusals := _refusals(_with_ranks(subgraph), lambda layer: layer):
                raise LayersFailed(refusals) from error
            raise BackendError(engine.explain(error)) from error


def _with_ranks(graph: Graph) -> Graph:
    """A layer cannot be compiled alone without them. In a whole graph, OpenVINO works them out."""
    if all(info.shape is not None for info in graph.tensors.values()):
        return graph
    typical = get_dialect(graph.dialect).typical_shapes(graph, {})
    ranked = {
        name: replace(info, shape=(None,) * len(typical[name]))
        for name, info in graph.tensors.items()
        if info.shape is None and name in typical
    }
    return replace(graph, tensors={**graph.tensors, **ranked})


def _refusals(graph: Graph, kind: Callable[[Layer], Hashable]) -> dict[str, str]:
    refusals = {}
    verdicts: dict[Hashable, str | None] = {}
    stateless = replace(graph, state=())  # a layer alone may read a state that it does not write
    for layer in graph.layers:
        if not (reason := find_hazard(graph, layer)):
            if (key := kind(layer)) not in verdicts:
                verdicts[key] = _probe(stateless.subgraph([layer], layer.writes))
            reason = verdicts[key]
        if reason:
            refusals[layer.name] = reason
    return refusals


def _probe(graph: Graph) -> str | None:
    try:
        engine.compile_model(engine.convert(graph, with_weights=False), threads=1)
    except Exception as error:
        return brief(engine.explain(error), 240)
    return None
