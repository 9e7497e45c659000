"""Folds a batch normalization into the weights and bias of the convolution that feeds only it."""

from dataclasses import replace

import numpy as np

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.compiler.passes.folding.constants import MAX_RESULT_BYTES
from dinfer.ir.dialects.constants import plain_value
from dinfer.ir.dialects.patterns import BatchNorm
from dinfer.ir.graph import Array, Graph, Layer


def fold_batch_norms(graph: Graph) -> Graph:
    return sweep(graph, _fold)


def _fold(editor: Editor, last: Layer) -> None:
    windows = editor.patterns.windows
    norm = windows.batch_norm(editor.graph, last, editor.feeder)
    convolution = editor.feeder(norm.layers[0], norm.source) if norm else None
    if norm is None or convolution is None or (folded := _folded_filter(editor, convolution, norm)) is None:
        return
    weights = editor.store(f"{convolution.name}/folded_weights", folded[0])
    bias = editor.store(f"{convolution.name}/folded_bias", folded[1])
    merged = windows.ending_as(replace(convolution, inputs=(convolution.inputs[0], weights, bias)), last)
    editor.substitute(last, (merged, (convolution, *norm.layers)))


def _folded_filter(editor: Editor, convolution: Layer, norm: BatchNorm) -> tuple[Array, Array] | None:
    axis = editor.patterns.windows.filter_axis(editor.graph, convolution)
    if axis is None or not editor.is_private(convolution, convolution.inputs[1]):
        return None
    weights = plain_value(editor.graph, convolution.inputs[1])
    # Narrower weights would be rounded a second time.
    if weights is None or weights.dtype not in (np.float32, np.float64) or weights.ndim <= axis:
        return None
    channels = (weights.shape[axis],)
    has_bias = any(convolution.inputs[2:])
    bias = plain_value(editor.graph, convolution.inputs[2]) if has_bias else np.zeros(channels)
    if bias is None or {bias.shape, norm.scale.shape, norm.shift.shape} != {channels}:
        return None
    if weights.nbytes > MAX_RESULT_BYTES:
        return None
    along_axis = norm.scale.reshape(channels + (1,) * (weights.ndim - axis - 1))
    try:
        # A weight that is too small for its type would lose digits, or all of them.
        with np.errstate(all="ignore", under="raise"):
            scaled = (weights * along_axis).astype(weights.dtype)
    except FloatingPointError:
        return None
    with np.errstate(all="ignore"):
        folded = scaled, (bias * norm.scale + norm.shift).astype(weights.dtype)
    return folded if all(np.isfinite(part).all() for part in folded) else None
