"""onnxruntime's operators on weights of a few bits, with a scale for each block. They compute in floats."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    common_type,
    gives,
    prepare_together,
    require_operands,
    widened,
)
from dinfer_workers.backends.reference.onnx_kernels.products import product

_FLOATS = ("float16", "bfloat16", "float32")
_FP4_LEVELS = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
# Quantiles of a normal distribution, scaled to end at -1 and 1.
_NF4_LEVELS = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


@kernel("com.microsoft:MatMulNBits", inputs=(3, 6))
def matmul_n_bits(site: Site) -> Kernel:
    """2, 4 or 8 bits, not prepacked."""
    # `accuracy_level` is only the least that is asked for, so the input is never quantized.
    require_operands(site, 0, 1, 2)
    common_type(site, [1], "uint8")
    gives(site, common_type(site, (0, 2, 5), *_FLOATS))
    depth, count, block = (site.option(name) for name in ("K", "N", "block_size"))
    bits = site.options.get("bits", 4)
    require(bits in (2, 4, 8), f"weights of {bits} bits are not implemented")
    require(min(depth, count, block) > 0, "K, N and block_size are not all positive")
    require(not site.options.get("weight_prepacked"), "weights packed for a GPU are not implemented")

    def unpack(packed: Array) -> Array:
        fields = packed.reshape(count, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(fields & (2**bits - 1), np.float32).reshape(count, -1)

    def dequantize(weights: Array, scales: Array, zeros: Array | None, blocks: Array | None) -> Array:
        blocks = np.arange(depth) // block if blocks is None else blocks[:depth]
        rows = unpack(weights)[:, :depth]
        if zeros is None:
            rows -= 2 ** (bits - 1)
        else:
            rows -= (unpack(zeros) if zeros.dtype == np.uint8 else widened(zeros).reshape(count, -1))[
                :, blocks
            ]
        rows *= widened(scales).reshape(count, -1)[:, blocks]
        return rows.T

    matrix_of = prepare_together(site, (1, 2, 3, 4), dequantize)

    def run(data: Array, *rest: Array | None) -> Array:
        *weights, bias = (*rest, None, None, None)[:5]
        result = product(widened(data), matrix_of(*weights))
        return np.asarray(result if bias is None else result + widened(bias), data.dtype)

    return run


@kernel("com.microsoft:MatMulBnb4", inputs=3)
def matmul_bnb4(site: Site) -> Kernel:
    """FP4 and NF4 weights, transposed."""
    require_operands(site, 0, 1, 2)
    common_type(site, [1], "uint8")
    gives(site, common_type(site, (0, 2), *_FLOATS))
    depth, count, block, kind = (site.option(name) for name in ("K", "N", "block_size", "quant_type"))
    require(kind in (0, 1) and site.options.get("transB", 1), "only transposed FP4 and NF4 are implemented")
    require(min(depth, count, block) > 0, "K, N and block_size are not all positive")
    levels = np.array((_FP4_LEVELS, _NF4_LEVELS)[kind], np.float32)

    def dequantize(packed: Array, peaks: Array) -> Array:
        codes = np.stack([packed >> 4, packed & 15], axis=-1).reshape(-1)[: count * depth]
        weights: Array = levels[codes] * widened(peaks).repeat(block)[: count * depth]
        return weights.reshape(count, depth).T

    matrix_of = prepare_together(site, (1, 2), dequantize)
    return lambda data, *weights: np.asarray(product(widened(data), matrix_of(*weights)), data.dtype)


@kernel("com.microsoft:GatherBlockQuantized", inputs=(3, 4))
def gather_block_quantized(site: Site) -> Kernel:
    """int4 and uint4 tables."""
    require_operands(site, 0, 1, 2)
    require(common_type(site, (0, 3), "int4", "uint4"), "its table's type is unknown")
    gives(site, common_type(site, [2], *_FLOATS))
    block, block_axis = site.options.get("block_size", 128), site.options.get("quantize_axis", 1)
    require(block > 0, "block_size is not positive")
    gather_axis = site.options.get("gather_axis", 0)

    def dequantize(table: Array, scales: Array, zeros: Array | None) -> Array:
        blocks, values = np.arange(table.shape[block_axis]) // block, table.astype(np.float32)
        if zeros is not None:
            values -= zeros.astype(np.float32).take(blocks, block_axis)
        return np.asarray(values * widened(scales).take(blocks, block_axis), scales.dtype)

    table_of = prepare_together(site, (0, 2, 3), dequantize)
    return lambda table, indices, scales, zeros=None: table_of(table, scales, zeros).take(
        indices, gather_axis
    )
