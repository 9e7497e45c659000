"""Operators that only move data."""

import math

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import Value, movement
from dinfer.compiler.lowering.tosa.arithmetic import compare, select
from dinfer.compiler.lowering.tosa.builder import UNSIGNED_SHIFT


@rule("Identity")
def identity(node: Node) -> Value:
    return node.x


@rule("Reshape")
def reshape(node: Node) -> Value:
    x, keeps_zeros = node.x, node.get("allowzero")
    return x.reshape(
        *(n if n or keeps_zeros else x.shape[axis] for axis, n in enumerate(node.numbers("shape", 1)))
    )


@rule("Flatten")
def flatten(node: Node) -> Value:
    return node.x.reshape(math.prod(node.x.shape[: node.get("axis", 1)]), -1)


@rule("Squeeze")
def squeeze(node: Node) -> Value:
    x = node.x
    axes = set(map(x.axis, node.numbers("axes", 1))) or {axis for axis, n in enumerate(x.shape) if n == 1}
    return x.reshape(*(n for axis, n in enumerate(x.shape) if axis not in axes))


@rule("Unsqueeze")
def unsqueeze(node: Node) -> Value:
    return node.x.reshape(*np.expand_dims(np.broadcast_to(0, node.x.shape), node.numbers("axes", 1)).shape)


@rule("Transpose")
def transpose(node: Node) -> Value:
    return node.x.transpose(*node.get("perm", reversed(range(node.x.rank))))


@rule("Concat")
def concat(node: Node) -> Value:
    return movement.concat(node.inputs, node.get("axis"))


@rule("Split")
def split(node: Node) -> list[Value]:
    node.ignore("num_outputs")
    axis, count = node.x.axis(node.get("axis", 0)), len(node.layer.outputs)
    length = node.x.shape[axis]
    most = -(-length // count)
    sizes = node.numbers("split", 1) or [*[most] * (count - 1), length - most * (count - 1)]
    return movement.split(node.x, axis, sizes)


@rule("Slice")
def take_ranges(node: Node) -> Value:
    x, starts = node.x, node.numbers("starts", 1)
    axes, steps = node.numbers("axes", 3) or range(len(starts)), node.numbers("steps", 4) or [1] * len(starts)
    ranges = list(map(range, x.shape))
    for axis, start, end, step in zip(axes, starts, node.numbers("ends", 2), steps, strict=True):
        if step < 0 and end >= 2**31 - 1:
            raise Refusal("it steps backward to the largest integer, on which engines disagree")
        ranges[axis] = ranges[axis][max(start, -x.shape[axis]) : end : step]
    return movement.strided_slice(x, ranges)


@rule("Pad")
def pad(node: Node) -> Value:
    x, mode = node.x, node.get("mode", "constant")
    margins = np.zeros((x.rank, 2), int)
    margins[node.numbers("axes", 3) or slice(None)] = np.reshape(node.numbers("pads", 1), (2, -1)).T
    default = node.get("value", 0) - (UNSIGNED_SHIFT if node.is_unsigned(node.layer.inputs[0]) else 0)
    if mode == "constant":
        return movement.pad(x, margins.tolist(), node.optional(2) or default)
    cropped = movement.pad(x, np.minimum(margins, 0).tolist())
    return movement.pad_from_within(cropped, np.maximum(margins, 0).tolist(), mode)


@rule("Gather")
def gather(node: Node) -> Value:
    x, axis = node.x, node.get("axis", 0)
    if node.layer.inputs[1] in node.builder.source.constants:
        return movement.take(x, node.constant(1, "indices"), axis)
    indices = node.input(1)
    return movement.gather(x, select(compare("<", indices, 0), indices + x.shape[axis], indices), axis)


@rule("Expand")
def expand(node: Node) -> Value:
    return movement.broadcast(node.x, tuple(node.numbers("shape", 1)))


@rule("Tile")
def tile(node: Node) -> Value:
    return movement.tile(node.x, node.numbers("repeats", 1))


@rule("DepthToSpace")
def depth_to_space(node: Node) -> Value:
    x, block = node.x.transpose(0, 2, 3, 1), node.get("blocksize")
    if node.get("mode", "DCR") == "CRD":
        x = x.reshape(-1, x.shape[3] // block**2, block**2).transpose(0, 2, 1).reshape(*x.shape)
    return movement.depth_to_space(x, block).transpose(0, 3, 1, 2)


@rule("SpaceToDepth")
def space_to_depth(node: Node) -> Value:
    return movement.space_to_depth(node.x.transpose(0, 2, 3, 1), node.get("blocksize")).transpose(0, 3, 1, 2)
