"""Operators that move blocks of an image between its space and its depth or batch."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import windows
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    dtype_of,
    require_rank,
    require_same_quantization,
)
from dinfer_workers.backends.reference.tflite_kernels.movement.padding import pads_for, stored_zero


@kernel("DEPTH_TO_SPACE", inputs=1)
def depth_to_space(site: Site) -> Kernel:
    block = _block_size(site)

    def run(image: Array) -> Array:
        batch, height, width, depth = image.shape
        channels = depth // block**2
        blocks = image.reshape(batch, height, width, block, block, channels)
        return blocks.swapaxes(2, 3).reshape(batch, height * block, width * block, channels)

    return run


@kernel("SPACE_TO_DEPTH", inputs=1)
def space_to_depth(site: Site) -> Kernel:
    block = _block_size(site)

    def run(image: Array) -> Array:
        batch, height, width, depth = image.shape
        rows, columns = height // block, width // block
        blocks = image.reshape(batch, rows, block, columns, block, depth)
        return blocks.swapaxes(2, 3).reshape(batch, rows, columns, block**2 * depth)

    return run


def _block_size(site: Site) -> int:
    dtype_of(site.input(0), site.output)
    require_rank(4, site.input(0))
    block: int = site.options.get("block_size", 0)
    require(block > 0, "it has no block size")
    return block


@kernel("SPACE_TO_BATCH_ND", inputs=3)
def space_to_batch(site: Site) -> Kernel:
    _check_batch_operands(site)
    zero = stored_zero(site.output)

    def run(image: Array, block_shape: Array, pads: Array) -> Array:
        blocks = _blocks(image, block_shape)
        image = windows.pad(image, pads_for(image, np.pad(pads, ((1, 1), (0, 0)))), zero)
        batch, *space, depth = image.shape
        counts = [size // block for size, block in zip(space, blocks, strict=True)]
        split = image.reshape(batch, *np.stack([counts, blocks], axis=1).flat, depth)
        within = range(2, split.ndim - 1, 2)
        return np.moveaxis(split, within, range(len(blocks))).reshape(
            math.prod(blocks) * batch, *counts, depth
        )

    return run


@kernel("BATCH_TO_SPACE_ND", inputs=3)
def batch_to_space(site: Site) -> Kernel:
    _check_batch_operands(site)

    def run(image: Array, block_shape: Array, crops: Array) -> Array:
        blocks = _blocks(image, block_shape)
        batch, counts, depth = len(image) // math.prod(blocks), image.shape[1:-1], image.shape[-1]
        split = image.reshape(*blocks, batch, *counts, depth)
        space = np.multiply(counts, blocks)
        within = range(2, split.ndim - 1, 2)
        image = np.moveaxis(split, range(len(blocks)), within).reshape(batch, *space, depth)
        before, after = crops.reshape(len(blocks), 2).T
        if crops.min() < 0 or (before > space - after).any():
            raise ValueError(f"the crops {crops.tolist()} do not fit the size {space.tolist()}")
        return image[:, *map(slice, before, space - after)]

    return run


def _check_batch_operands(site: Site) -> None:
    require_same_quantization(site.input(0), site.output)
    require(dtype_of(site.output).kind in "biuf", "it moves only numbers and booleans")
    require(len(site.input(0).shape or ()) in (0, 3, 4), "its input has neither rank 3 nor rank 4")
    dtype_of(*site.inputs[1:], among=("int32",))


def _blocks(image: Array, block_shape: Array) -> list[int]:
    if block_shape.shape != (image.ndim - 2,) or block_shape.min() < 1:
        raise ValueError(f"{block_shape.tolist()} is not a block size for each spatial axis")
    return list(block_shape.tolist())
