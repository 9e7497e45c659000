"""TFLite defines no shape inference, so a layer is run on the reference kernels to see what comes out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np

from dinfer.backend import Backend, Workload, constant_value
from dinfer.backend.discovery import compile_on
from dinfer.backend.registry import BackendChoice
from dinfer.compiler.network.arguments import Mismatch, dims, merge_shapes, require
from dinfer.errors import InputError
from dinfer.ir.dialects.tflite.operands import SHAPED_BY
from dinfer.ir.graph import STRING, Array, Graph, Shape, TensorInfo

Free: TypeAlias = tuple[str, int]
"""An input, and one of its free axes counted from the end, as broadcasting lines them up."""
Sizes: TypeAlias = Mapping[Free, int]

# The search for sizes that suit a layer stops at operands of this many elements.
_MOST_ELEMENTS = 1 << 24
_LARGEST_HINT = 1 << 12


@cache
def _reference() -> Backend:
    return BackendChoice("reference", "reference").create()


def shaped_results(graph: Graph) -> list[TensorInfo]:
    """`graph` is one layer. A stated shape stands where none can be worked out."""
    (layer,) = graph.layers
    results = [graph.tensors[name] for name in graph.outputs]
    is_stated = all(info.shape is not None for info in results)
    deciding = [name for place, name in enumerate(layer.inputs) if place in SHAPED_BY.get(layer.op_type, ())]
    if computed := [name for name in deciding if name in graph.inputs]:
        require(is_stated, f"the shape of its result depends on the values of {computed[0]!r}: give `shape`")
        return results
    if refusal := _reference().support(graph).get(layer.name):
        require(is_stated, f"the reference kernels refuse {layer.op_type}: {refusal}")
        return results

    trials = _ShapeSearch(graph).shapes()
    return [_with_shape(info, [shapes[place] for shapes in trials]) for place, info in enumerate(results)]


def _with_shape(info: TensorInfo, seen: list[Shape]) -> TensorInfo:
    if len(set(map(len, seen))) > 1:
        require(info.shape is not None, "the rank of its result is not fixed: give `shape`")
        return info
    inferred = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=True))
    return replace(info, shape=merge_shapes(inferred, info.shape))


class _ShapeSearch:
    """Finds sizes for the free dimensions that the layer takes, then changes them to see what follows."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._workload: Workload = compile_on(_reference(), graph)
        self._shapes = {name: dims(graph.tensors[name]) for name in graph.layers[0].reads}
        self._free = [
            (name, axis - len(self._shapes[name]))
            for name in graph.inputs
            for axis, dim in enumerate(self._shapes[name])
            if dim is None
        ]
        self._problem = ""

    def shapes(self) -> list[list[Shape]]:
        """Those of the results, in each trial that the layer took."""
        for place, start in enumerate(self._starts()):
            if place and self._elements(start) > _MOST_ELEMENTS:
                continue
            if first := self._run(start):
                return [first, *filter(None, map(self._run, self._variations(start)))]
        raise Mismatch(self._problem)

    def _starts(self) -> Iterator[Sizes]:
        yield {free: self._size_in_others(free[1]) for free in self._free}
        for size in self._hints() if self._free else ():
            # A batch stays small, since only the image has to hold a window.
            yield {(name, axis): 1 if axis == -4 else size for name, axis in self._free}
            yield from ({free: size if free == one else 1 for free in self._free} for one in self._free)

    def _variations(self, start: Sizes) -> Iterator[Sizes]:
        """Multiples keep whatever divided a size, and this one is larger than any step."""
        steps = [
            value
            for key, value in self._graph.layers[0].attributes.items()
            if key.startswith(("stride_", "block_"))
        ]
        if self._graph.layers[0].op_type == "STRIDED_SLICE":
            steps += self._hints()
        factor = max(steps, default=1) + 1
        groups = [{free} for free in self._free]
        groups += [{free for free in self._free if free[1] == axis} for _, axis in self._free]
        for group in dict.fromkeys(map(frozenset, [*groups, self._free])):
            if group:
                yield {free: size * factor if free in group else size for free, size in start.items()}
            if any(start[free] > 1 for free in group):  # a slice may have been as long as it gets
                yield {free: 1 if free in group else size for free, size in start.items()}

    def _size_in_others(self, axis: int) -> int:
        sizes = (shape[axis] for shape in self._shapes.values() if len(shape) >= -axis)
        is_joined = self._graph.layers[0].op_type in ("CONCATENATION", "PACK")
        return next((size for size in sizes if isinstance(size, int) and size), 1) if is_joined else 1

    def _hints(self) -> list[int]:
        """Sizes that might suit: the numbers in the layer, and what they make together."""
        options = [v for v in self._graph.layers[0].attributes.values() if type(v) is int]
        numbers = {2, *options, *(dim for s in self._shapes.values() for dim in s if isinstance(dim, int))}
        wholes = set()
        for name, weight in self._graph.constants.items():
            info = self._graph.tensors[name]
            if weight.is_small and info.dtype in (np.int32, np.int64) and info.quantization is None:
                listed = [abs(item) for item in constant_value(self._graph, name).reshape(-1).tolist()]
                numbers.update(listed, [max(listed, default=0) + 1])
                wholes.update([sum(listed), math.prod(listed)])
        numbers |= {number * option for number in numbers for option in options}
        fixed = math.prod(
            dim for name in self._graph.inputs for dim in self._shapes[name] if isinstance(dim, int)
        )
        wholes |= {whole // math.gcd(whole, fixed) for whole in wholes if whole}
        return sorted(
            {n for n in numbers if 1 < n <= _LARGEST_HINT} | {n for n in wholes if 1 < n <= _MOST_ELEMENTS}
        )

    def _input_shapes(self, sizes: Sizes) -> dict[str, list[int]]:
        return {
            name: [
                dim if isinstance(dim, int) else sizes[name, axis - len(shape)]
                for axis, dim in enumerate(shape)
            ]
            for name, shape in self._shapes.items()
            if name in self._graph.inputs
        }

    def _elements(self, sizes: Sizes) -> int:
        return max(map(math.prod, self._input_shapes(sizes).values()))

    def _run(self, sizes: Sizes) -> list[Shape] | None:
        shapes = self._input_shapes(sizes)
        # An index suits as 0, and a divisor as 1.
        for fill in (0, 1):
            feeds = {name: _filled(self._graph.tensors[name], shape, fill) for name, shape in shapes.items()}
            try:
                results = self._workload.run(feeds)
            except InputError as error:
                self._problem = self._problem or str(error.__cause__ or error)
            else:
                return [results[name].shape for name in self._graph.outputs]
        return None


def _filled(info: TensorInfo, shape: list[int], fill: int) -> Array:
    """It takes no memory."""
    return np.broadcast_to(np.array(b"" if info.dtype == STRING else fill, info.dtype), shape)
