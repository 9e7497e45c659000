"""The backend and its workload."""

import importlib.metadata
import os
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cache, lru_cache
from typing import Any

from dinfer.backend import Array, Backend, BackendError, Device, Graph, InputError, LayersFailed, Workload
from dinfer.compiler.lowering import CannotLower, find_lowering, lower
from dinfer.compiler.lowering.fixed_shapes import with_input_shapes
from dinfer.ir.graph import Shape, format_shape
from dinfer_workers.backends.tosa.engine import Program, ReferenceModel

_SHAPES_KEPT = 4  # each holds a copy of the weights


class TosaBackend(Backend):
    summary = "ONNX and TFLite layers that lower to TOSA 1.0, in Arm's reference model"
    environment = "tosa"
    requires = ("tosa_tools",)

    def device(self) -> Device:
        return Device(
            f"Arm's TOSA reference model {importlib.metadata.version('tosa-tools')}", relative_speed=0.03
        )

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        lowering = find_lowering(subgraph.dialect, "tosa")
        if lowering is None:
            return {layer.name: f"{subgraph.dialect} is not lowered to tosa" for layer in subgraph.layers}
        return lowering.refusals(subgraph)

    def compile(self, subgraph: Graph) -> Workload:
        return TosaWorkload(subgraph, _shared_model(os.getpid(), self.threads))


@cache
def _shared_model(_pid: int, threads: int) -> ReferenceModel:
    """A forked process must not share its parent's pipes."""
    return ReferenceModel(sys.executable, threads)


class TosaWorkload(Workload):
    """TOSA's shapes are static, so the subgraph is lowered again for each new set of input shapes."""

    def __init__(self, subgraph: Graph, model: ReferenceModel) -> None:
        self._inputs, self._outputs, self._model = subgraph.inputs, subgraph.outputs, model

        @lru_cache(_SHAPES_KEPT)
        def program(*shapes: Shape) -> Program:
            sizes = dict(zip(subgraph.inputs, shapes, strict=True))
            return Program(lower(with_input_shapes(subgraph, sizes), "tosa"))

        self._program = program
        declared = [subgraph.tensors[name].static_shape for name in subgraph.inputs]
        if None not in declared:
            try:
                program(*declared)
            except CannotLower as error:
                raise LayersFailed(error.reasons) from None

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        shapes = [inputs[name].shape for name in self._inputs]
        try:
            program = self._program(*shapes)
        except CannotLower as error:
            layer, reason = next(iter(error.reasons.items()))
            given = ", ".join(map(format_shape, shapes))
            kind = InputError if error.is_misfit else BackendError
            raise kind(f"With inputs of {given}, the layer {layer!r} cannot be lowered: {reason}.") from None
        return dict(zip(self._outputs, self._model.run(program, inputs), strict=True))
