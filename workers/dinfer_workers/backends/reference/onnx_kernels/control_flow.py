"""If, Loop and Scan. Their bodies run as any graph does, so dinfer's own kernels apply inside them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.windows import pad
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import opset


@kernel("If", inputs=1, outputs=None)
def branch(site: Site) -> Kernel:
    then, otherwise = site.body("then_branch"), site.body("else_branch")
    return lambda condition, *captured: (then if condition.item() else otherwise)((), captured)


@kernel("Loop", outputs=None)
def loop(site: Site) -> Kernel:
    body, operand_count = site.body("body"), len(site.layer.inputs)
    carried_count = len(site.option("body").inputs) - 2
    scanned = _body_outputs(site)[1 + carried_count :]

    def run(*operands: Any) -> tuple[Any, ...]:
        limit, condition = (*operands[:operand_count], None, None)[:2]
        carried, captured = operands[2:operand_count], operands[operand_count:]
        # With no condition given, the specification ignores the body's. Engines honour it all the same.
        condition = np.array(True) if condition is None else condition
        rounds: list[Sequence[Array]] = []
        while condition.item() and (limit is None or len(rounds) < limit.item()):
            condition, *results = body((np.array(len(rounds), np.int64), condition, *carried), captured)
            carried = tuple(results[:carried_count])
            rounds.append(results[carried_count:])
        return (*carried, *_stack(rounds, scanned))

    return run


@kernel("Scan", outputs=None)
def scan(site: Site) -> Kernel:
    if opset(site) < 9:
        return _batched_scan(site)
    return _scan(site, len(site.layer.inputs))


def _batched_scan(site: Site) -> Kernel:
    """At opset 8 every operand has a batch axis, and the first holds the sequences' lengths."""
    operand_count, input_count = len(site.layer.inputs) - 1, site.options.get("num_scan_inputs", 0)
    options = dict(site.options)
    if "directions" in options:
        options["scan_input_directions"] = options.pop("directions")
    scan_one, carried_count = _scan(site.with_options(options), operand_count), operand_count - input_count

    def run(lengths: Array | None, *operands: Any) -> tuple[Any, ...]:
        carried, sequences = operands[:carried_count], operands[carried_count:operand_count]
        batch, longest = sequences[0].shape[:2]
        if lengths is not None and ((lengths < 1) | (lengths > longest)).any():
            raise ValueError(f"sequence lengths must be 1 to {longest}")
        items = []
        for item in range(batch):
            length = longest if lengths is None else lengths[item]
            own = [value[item, ...] for value in carried] + [value[item, :length] for value in sequences]
            results = scan_one(*own, *operands[operand_count:])
            padded = [
                pad(value, ((0, longest - length), *[(0, 0)] * (value.ndim - 1)), 0)
                for value in results[carried_count:]
            ]
            items.append((*results[:carried_count], *padded))
        return tuple(_stack(items, site.outputs))

    return run


def _scan(site: Site, operand_count: int) -> Kernel:
    body, input_count = site.body("body"), site.options.get("num_scan_inputs", 0)
    require(0 < input_count <= operand_count, "num_scan_inputs does not suit its operands")
    carried_count = operand_count - input_count
    scanned = _body_outputs(site)[carried_count:]
    reading, writing = _traversal(site, "input", input_count), _traversal(site, "output", len(scanned))

    def run(*operands: Any) -> tuple[Any, ...]:
        carried, captured = operands[:carried_count], operands[operand_count:]
        sequences = [
            np.moveaxis(operand, axis, 0)[::step]
            for operand, (axis, step) in zip(operands[carried_count:operand_count], reading, strict=True)
        ]
        if len(set(map(len, sequences))) > 1:
            raise ValueError("the scanned inputs differ in length")
        rounds = []
        for index in range(len(sequences[0])):
            results = body((*carried, *(sequence[index, ...] for sequence in sequences)), captured)
            carried = results[:carried_count]
            rounds.append(results[carried_count:])
        stacked = zip(_stack(rounds, scanned), writing, strict=True)
        return (*carried, *(np.moveaxis(array[::step], 0, axis) for array, (axis, step) in stacked))

    return run


def _body_outputs(site: Site) -> list[TensorInfo]:
    graph = site.option("body")
    return [graph.tensors[name] for name in graph.outputs]


def _traversal(site: Site, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and the step of each scanned input or output."""
    axes = site.options.get(f"scan_{side}_axes", (0,) * count)
    backwards = site.options.get(f"scan_{side}_directions", (0,) * count)
    require(len(axes) == len(backwards) == count, f"it needs an axis and a direction for each scanned {side}")
    return [(axis, -1 if reverse else 1) for axis, reverse in zip(axes, backwards, strict=True)]


def _stack(rounds: Sequence[Sequence[Array]], infos: Sequence[TensorInfo]) -> list[Array]:
    if rounds:
        return [np.stack(values) for values in zip(*rounds, strict=True)]
    return [
        np.empty((0, *(dim if isinstance(dim, int) else 0 for dim in info.shape or ())), info.dtype)
        for info in infos
    ]
