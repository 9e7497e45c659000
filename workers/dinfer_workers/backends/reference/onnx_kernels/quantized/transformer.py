"""What onnxruntime's quantizer makes of a fused BERT's attention and embeddings."""

import math
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.affine import (
    dequantize,
    exact_matrix,
    integer_product,
)
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    byte_type,
    common_type,
    gives,
    prepare_together,
    require_operands,
)
from dinfer_workers.backends.reference.onnx_kernels.products import to_floats


@kernel("com.microsoft:QAttention", inputs=(5, 9), outputs=(1, 2))
def qattention(site: Site) -> Kernel:
    """No rotary embedding, shared past buffer or mask of rank 4."""
    require_operands(site, *range(5))
    byte_type(site, 0, 6)
    byte_type(site, 1, 7)
    common_type(site, (2, 3, 4, 8), "float32")
    gives(site, np.float32, np.float32)
    for option in ("do_rotary", "past_present_share_buffer"):
        require(not site.options.get(option), f"{option} is not implemented")
    mask_info = site.optional_input(5)
    require(not mask_info or len(mask_info.shape or ()) < 4, "a mask of rank 4 is not implemented")
    heads, is_causal = site.option("num_heads"), site.options.get("unidirectional")
    require(heads > 0, "num_heads is not positive")
    stated_scale, penalty = (
        site.options.get("scale"),
        np.float32(site.options.get("mask_filter_value", -10000)),
    )
    matrix_of = prepare_together(site, (1, 7), exact_matrix)

    def run(
        data: Array, weights: Array, bias: Array, scale: Array, weights_scale: Array, *rest: Array | None
    ) -> tuple[Array, Array]:
        mask, zero, weights_zero, past = (*rest, *[None] * 4)[:4]
        sums = integer_product(data, zero, matrix_of(weights, weights_zero))
        batch, length, width = sums.shape
        parts = to_floats(sums, scale, weights_scale, bias).reshape(
            batch, length, 3, heads, width // 3 // heads
        )
        parts = parts.transpose(2, 0, 3, 1, 4)
        queries, present = parts[0], parts[1:] if past is None else np.concatenate([past, parts[1:]], 3)
        keys, values = present
        total = keys.shape[2]
        scores = queries @ keys.swapaxes(2, 3) * (stated_scale or 1 / math.sqrt(queries.shape[3]))
        if mask is not None:
            scores += np.where(_visible(mask, batch, total), 0, penalty)
        if is_causal:
            scores[..., ~np.tri(length, total, total - length, bool)] = -np.inf
        powers = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
        mixed = powers / powers.sum(3, keepdims=True) @ values
        return mixed.swapaxes(1, 2).reshape(batch, length, width // 3), present

    return run


def _visible(mask: Array, batch: int, total: int) -> Array:
    """A mask of rank 1 holds where each sequence ends, and then perhaps where each starts."""
    if mask.ndim == 1:
        ends, *starts = mask.reshape(-1, batch, 1)
        if len(starts) > 1:
            raise ValueError(f"a mask of rank 1 must have {batch} or {2 * batch} elements")
        mask = (np.arange(total) < ends) & (np.arange(total) >= (starts[0] if starts else 0))
    return np.asarray(mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


@kernel("com.microsoft:QEmbedLayerNormalization", inputs=18, outputs=2)
def qembed_layer_normalization(site: Site) -> Kernel:
    require_operands(site, 0, 2, 3, 5, 6, 8, 9, 11, 12, 13, 14, 16, 17)
    if site.optional_input(1):
        require_operands(site, 4, 10, 15)
    byte_type(site, *range(2, 7), *range(13, 18))
    gives(site, np.float32, np.int32)
    epsilon = site.options.get("epsilon", 1e-12)

    def run(words: Array, segments: Array | None, *rest: Any) -> tuple[Array, Array]:
        tables, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]

        def look_up(table: int, rows: Any = ...) -> Array:
            return dequantize(tables[table][rows], scales[table], zeros[table])

        if any((ids < 0).any() for ids in (words, segments) if ids is not None):
            raise IndexError("an id is negative")
        summed = look_up(0, words) + look_up(1, np.arange(words.shape[1]))
        if segments is not None:
            summed += look_up(2, segments)
        summed -= summed.mean(2, keepdims=True)
        normal = summed / np.sqrt((summed * summed).mean(2, keepdims=True) + epsilon)
        lengths = np.zeros(len(words), np.int32) if mask is None else (mask == 1).sum(1, np.int32)
        return normal * look_up(3) + look_up(4), lengths

    return run
