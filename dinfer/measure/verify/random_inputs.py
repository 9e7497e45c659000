"""Inputs for a model when the user gives none."""

from collections.abc import Iterator, Mapping

import numpy as np

from dinfer.compiler.planner.planning import check_shapes
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Array, Graph, Shape, TensorInfo
from dinfer.ir.graph.strings import string_array
from dinfer.ir.tensorfiles import zero_inputs

# The lowest float, and the lowest and highest of an integer that may be an index, a mask or a length.
_RANGES = ((-1.0, 0, 1), (0.0, 1, 1), (0.0, 0, 0))
_WORDS = (b"one", b"two", b"Three", b"")


def random_inputs(graph: Graph, shapes: Mapping[str, Shape], seed: int) -> Iterator[dict[str, Array]]:
    """Sets of values, each tamer than the last, since only a run shows which ones a model takes."""
    given = check_shapes(graph, shapes)
    infos = [info for info in graph.input_infos if not info.optional]
    if any(info.static_shape is None and info.name not in given for info in infos):
        given = dict(get_dialect(graph.dialect).typical_shapes(graph, given))
    blanks = zero_inputs(infos, given)
    for ranges in _RANGES:
        generator = np.random.default_rng(seed)
        yield {info.name: _draw(generator, info, blanks[info.name], *ranges) for info in infos}


def _draw(
    generator: np.random.Generator, info: TensorInfo, blank: Array, least_float: float, least: int, most: int
) -> Array:
    dtype, shape = blank.dtype, blank.shape
    if dtype.hasobject:
        return string_array(
            [_WORDS[index] for index in generator.integers(len(_WORDS), size=blank.size)], shape
        )
    if dtype.kind in "iu" and (info.quantization is not None or dtype.itemsize == 1):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind != "b" and "int" not in dtype.name:
        return np.asarray(generator.uniform(least_float, 1, shape)).astype(dtype)
    return np.asarray(generator.integers(least, most, shape, endpoint=True)).astype(dtype)
