"""Operators that run other subgraphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dinfer.ir.graph import TensorInfo
from dinfer_workers.backends.reference.kernel import Body, Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import dtype_of


@kernel("IF", outputs=None)
def branch(site: Site) -> Kernel:
    dtype_of(site.input(0), among=("bool",))
    then, otherwise = (
        _body(site, f"{name}_subgraph_index", site.inputs[1:], site.outputs) for name in ("then", "else")
    )
    count = len(site.inputs) - 1
    return lambda condition, *rest: (then if condition.item() else otherwise)(rest[:count], rest[count:])


@kernel("WHILE", outputs=None)
def loop(site: Site) -> Kernel:
    _require_types("results", site.outputs, site.inputs)
    condition = _body(site, "cond_subgraph_index", site.inputs, [TensorInfo("", np.dtype(np.bool_))])
    body = _body(site, "body_subgraph_index", site.inputs, site.outputs)
    count = len(site.inputs)

    def run(*operands: Any) -> tuple[Any, ...]:
        carried, captured = operands[:count], operands[count:]
        while condition(carried, captured)[0].item():
            carried = body(carried, captured)
        return carried

    return run


@kernel("STABLEHLO_COMPOSITE", outputs=None)
def composite(site: Site) -> Kernel:
    """Runs the decomposition that the file gives."""
    body = _body(site, "decomposition_subgraph_index", site.inputs, site.outputs)
    count = len(site.inputs)
    return lambda *operands: body(operands[:count], operands[count:])


def _body(site: Site, option: str, given: Sequence[TensorInfo], expected: Sequence[TensorInfo]) -> Body:
    graph = site.option(option)
    _require_types(f"{option}'s inputs", [graph.tensors[name] for name in graph.inputs], given)
    _require_types(f"{option}'s outputs", [graph.tensors[name] for name in graph.outputs], expected)
    return site.body(option)


def _require_types(what: str, found: Sequence[TensorInfo], expected: Sequence[TensorInfo]) -> None:
    first, second = (
        ", ".join(str(info.dtype or "a handle") for info in infos) for infos in (found, expected)
    )
    require(first == second, f"its {what} are ({first}), not ({second})")
