"""A subgraph compiled for the shapes that it expects, and for free ones once others come."""

import contextlib
import re
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from dinfer.backend import Array, BackendError, Graph, InputError, TensorInfo, Workload, initial_value
from dinfer.ir.graph import Shape
from dinfer_workers.backends.openvino import engine
from dinfer_workers.backends.openvino.engine import Executable
from dinfer_workers.backends.openvino.overflow import too_large
from dinfer_workers.backends.openvino.shape_cache import ShapeCache
from dinfer_workers.backends.shedding import is_large, shedding, weight_bytes

_SHAPES_REMEMBERED = 4096
_ABOUT_THE_REQUEST = re.compile(r"shape|dimension|broadcast|out of (?:bounds|range)|ind(?:ex|ices)", re.I)


class OpenVinoWorkload(Workload):
    def __init__(self, subgraph: Graph, threads: int, indices: Collection[str]) -> None:
        """`indices` are the tensors that layers use as such."""
        self._indices = indices
        self._subgraph, self._threads = subgraph, threads
        self._inputs, self._outputs = engine.input_names(subgraph), engine.output_names(subgraph)
        self._initial = {x.before: initial_value(subgraph, x) for x in subgraph.state}
        self._wide_inputs = [name for name in self._inputs if subgraph.tensors[name].dtype == np.int64]
        self._fixed: Executable | None = None
        self._free: Executable | None = None
        self._fixed_shapes = _expected_shapes([subgraph.tensors[name] for name in self._inputs])
        if not self._outputs:  # only dead layers, left by --no-optimize
            return
        if any(subgraph.tensors[name].shape is None for name in self._inputs):
            return  # OpenVINO needs the ranks, which the first request will show
        model = engine.convert(subgraph)
        if self._fixed_shapes is not None:
            with contextlib.suppress(RuntimeError):  # a batch of one is only a guess
                self._fixed = self._compile(engine.with_shapes(model, self._fixed_shapes))
        if self._fixed is None:
            self._free = self._compile_free(model)

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        if not self._outputs:
            return {}
        if self._initial:
            inputs = {**inputs, **(state or self._initial)}
        for name in self._wide_inputs:
            if not np.array_equal(inputs[name], inputs[name].astype(np.int32)):
                raise (
                    InputError(f"An index in {name!r} is out of range.")
                    if name in self._indices
                    else too_large(name)
                )
        arrays = [inputs[name] for name in self._inputs]
        try:
            results = dict(zip(self._outputs, self._executable_for(arrays).run(arrays), strict=True))
        except RuntimeError as error:
            reason = engine.explain(error)
            raise (InputError if _ABOUT_THE_REQUEST.search(reason) else BackendError)(reason) from None
        if self._initial:
            if state is not None:
                state.update({item.before: results[item.after].copy() for item in self._subgraph.state})
            return {name: results[name] for name in self._subgraph.outputs}
        return results

    def _compile(self, model: Any) -> Executable:
        with shedding(self._subgraph):
            return Executable(engine.compile_model(model, self._threads))

    def _compile_free(self, model: Any) -> Executable:
        """Compiled for free shapes, OpenVINO crashes or answers nonsense if they do not go together."""
        executable = self._compile(model)

        @lru_cache(_SHAPES_REMEMBERED)
        def check_shapes(*shapes: Shape) -> None:
            try:
                engine.with_shapes(model, shapes)
            except RuntimeError as error:
                reason = engine.explain(error)
                raise InputError(f"The model cannot take inputs of these shapes: {reason}") from None

        self._check_shapes = check_shapes
        self._shape_cache = ShapeCache(model, weight_bytes(self._subgraph), self._threads)
        return executable

    def _executable_for(self, arrays: Sequence[Array]) -> Executable:
        shapes = [array.shape for array in arrays]
        if self._fixed is not None and shapes == self._fixed_shapes:
            return self._fixed
        # At a boundary, even a size that the file gives is only expected. One that differs becomes free.
        tensors = self._subgraph.tensors
        loosened = {
            name: _admitting(tensors[name], shape)
            for name, shape in zip(self._inputs, shapes, strict=True)
            if tensors[name].shape is None or not tensors[name].admits(shape)
        }
        if loosened or self._free is None:
            subgraph = replace(self._subgraph, tensors={**tensors, **loosened})
            model = engine.convert(subgraph)
            if is_large(subgraph):  # each compilation repacks the weights
                self._fixed = self._free = None
            self._free, self._subgraph = self._compile_free(model), subgraph
        self._check_shapes(*shapes)
        return self._shape_cache.find(tuple(shapes)) or self._free


def _expected_shapes(inputs: Sequence[TensorInfo]) -> list[Shape] | None:
    """Fixed shapes run up to four times as fast. A free batch is taken to be 1; other sizes are unknown."""
    shapes = []
    for info in inputs:
        if info.shape is None or not all(isinstance(dim, int) for dim in info.shape[1:]):
            return None
        shapes.append(tuple(dim if isinstance(dim, int) else 1 for dim in info.shape))
    return shapes


def _admitting(info: TensorInfo, shape: Shape) -> TensorInfo:
    expected = info.shape if info.shape and len(info.shape) == len(shape) else shape
    freed = tuple(dim if dim == size else None for dim, size in zip(expected, shape, strict=True))
    return replace(info, shape=freed, details={})
