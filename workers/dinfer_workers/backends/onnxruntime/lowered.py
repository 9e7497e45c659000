"""TFLite subgraphs on onnxruntime, by way of the lowering to ONNX."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from dinfer.backend import Array, Graph, LayersFailed, LayerTime, TensorInfo, Workload
from dinfer.compiler.lowering import CannotLower
from dinfer.compiler.lowering.tflite_to_onnx import LOWERING
from dinfer.ir.graph import BOUNDARY_INPUTS, Shape


def lowered_refusals(subgraph: Graph, support: Callable[[Graph], Mapping[str, str]]) -> dict[str, str]:
    """What cannot be lowered, and what becomes an ONNX layer that `support` refuses."""
    reasons, draft = LOWERING.dry_run(_as_origins(subgraph))
    return {**_by_origin(draft, support(draft)), **reasons}


class LoweredWorkload(Workload):
    """Rules build on the shapes of the inputs. At a boundary those are only what the file expects."""

    def __init__(self, subgraph: Graph, compile_onnx: Callable[[Graph], Workload]) -> None:
        self._compile_onnx = compile_onnx
        self._boundaries = [
            name for name in subgraph.inputs if name in subgraph.details.get(BOUNDARY_INPUTS, ())
        ]
        self._lower(_as_origins(subgraph))

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        self._fit(inputs)
        return self._workload.run(inputs, outputs, state)

    def timed(
        self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]
    ) -> AbstractContextManager[Workload]:
        self._fit(inputs)
        return self._workload.timed(inputs, record)

    def _lower(self, subgraph: Graph) -> None:
        try:
            lowered = LOWERING.lower(subgraph)
        except CannotLower as error:
            raise LayersFailed(error.reasons) from None
        try:
            self._workload, self._subgraph = self._compile_onnx(lowered), subgraph
        except LayersFailed as error:
            raise LayersFailed(_by_origin(lowered, error.reasons)) from None

    def _fit(self, inputs: Mapping[str, Array]) -> None:
        """A size that proves to vary becomes free for good, so this seldom lowers again."""
        tensors = self._subgraph.tensors
        loosened = {
            name: _admitting(tensors[name], inputs[name].shape)
            for name in self._boundaries
            if not tensors[name].admits(inputs[name].shape)
        }
        if loosened:
            self._lower(replace(self._subgraph, tensors={**tensors, **loosened}))


def _admitting(info: TensorInfo, shape: Shape) -> TensorInfo:
    expected = info.shape if info.shape and len(info.shape) == len(shape) else shape
    return replace(
        info, shape=tuple(dim if dim == size else None for dim, size in zip(expected, shape, strict=True))
    )


def _as_origins(subgraph: Graph) -> Graph:
    """So that an ONNX layer's origins are this subgraph's layers, not those that they were made from."""
    return replace(subgraph, layers=tuple(replace(layer, origins=()) for layer in subgraph.layers))


def _by_origin(lowered: Graph, reasons: Mapping[str, str]) -> dict[str, str]:
    return {
        origin: f"as ONNX's {layer.op_type}, {reasons[layer.name]}"
        for layer in lowered.layers
        if layer.name in reasons
        for origin in layer.origins
    }
