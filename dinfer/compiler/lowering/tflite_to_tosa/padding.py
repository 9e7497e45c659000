"""Padding, and moving blocks of an image between its space and its depth or batch."""

import math

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import integers_of
from dinfer.compiler.lowering.tflite_to_tosa.quantized import is_unsigned
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT8, INT16, TosaBuilder, Value, movement
from dinfer.compiler.lowering.tosa.builder import UNSIGNED_SHIFT
from dinfer.compiler.lowering.tosa.emitter import scale_and_zero
from dinfer.ir.graph import Layer

_MIRROR_MODES = {0: "reflect", 1: "symmetric"}


@formula("PAD", "PADV2")
def pad(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    value = builder.read(layer.inputs[2]) if any(layer.inputs[2:]) else _stored_zero(builder, layer)
    return movement.pad(x, _margins(builder, layer.inputs[1], x.rank), value)


@formula("MIRROR_PAD")
def mirror_pad(builder: TosaBuilder, layer: Layer) -> Value:
    x, mode = builder.read(layer.inputs[0]), _MIRROR_MODES.get(layer.attributes.get("mode", 0))
    if mode is None:
        raise Refusal("its mode is neither REFLECT nor SYMMETRIC")
    margins = _margins(builder, layer.inputs[1], x.rank)
    if any(max(margin) > size - (mode == "reflect") for margin, size in zip(margins, x.shape, strict=True)):
        raise ValueError(f"{list(x.shape)} has too few values to mirror for the padding {margins}")
    return movement.pad_from_within(x, margins, mode)


@formula("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def depth_and_space(builder: TosaBuilder, layer: Layer) -> Value:
    move = movement.depth_to_space if layer.op_type == "DEPTH_TO_SPACE" else movement.space_to_depth
    return move(builder.read(layer.inputs[0]), layer.attributes["block_size"])


@formula("SPACE_TO_BATCH_ND")
def space_to_batch(builder: TosaBuilder, layer: Layer) -> Value:
    x, blocks, margins = _batch_operands(builder, layer)
    x = movement.pad(x, margins, _stored_zero(builder, layer))
    batch, *space, depth = x.shape
    counts = [size // block for size, block in zip(space, blocks, strict=True)]
    split = x.reshape(batch, *np.column_stack([counts, blocks]).flat, depth)
    return split.transpose(*_blocks_first(split.rank)).reshape(math.prod(blocks) * batch, *counts, depth)


@formula("BATCH_TO_SPACE_ND")
def batch_to_space(builder: TosaBuilder, layer: Layer) -> Value:
    x, blocks, margins = _batch_operands(builder, layer)
    _, *counts, depth = x.shape
    split = x.reshape(*blocks, -1, *counts, depth)
    joined = split.transpose(*np.argsort(_blocks_first(split.rank)).tolist())
    whole = joined.reshape(-1, *np.multiply(counts, blocks), depth)
    return movement.pad(whole, np.negative(margins).tolist())


def _blocks_first(rank: int) -> list[int]:
    """The order for [batch, a count and a block for each spatial axis, depth] that puts the blocks first."""
    return [*range(2, rank - 1, 2), 0, *range(1, rank - 1, 2), rank - 1]


def _batch_operands(builder: TosaBuilder, layer: Layer) -> tuple[Value, list[int], list[list[int]]]:
    x, blocks = builder.read(layer.inputs[0]), integers_of(builder, layer.inputs[1], "block shape")
    if len(blocks) != x.rank - 2 or min(blocks) < 1:
        raise ValueError(f"{blocks} is not a block size for each spatial axis of {list(x.shape)}")
    return x, blocks, [[0, 0], *_margins(builder, layer.inputs[2], len(blocks)), [0, 0]]


def _margins(builder: TosaBuilder, name: str, rank: int) -> list[list[int]]:
    amounts = integers_of(builder, name, "padding")
    if min(amounts, default=0) < 0:
        raise ValueError("the padding is negative")
    return list(np.reshape(amounts, (rank, 2)).tolist())


def _stored_zero(builder: TosaBuilder, layer: Layer) -> int:
    """What stands for 0 in the result. LiteRT heeds no zero point of int32."""
    dtype, quantization = builder.held_as(layer.outputs[0])
    if quantization and dtype in (INT8, INT16):
        return scale_and_zero(quantization)[1]
    return -UNSIGNED_SHIFT if is_unsigned(builder, layer.outputs[0]) else 0
