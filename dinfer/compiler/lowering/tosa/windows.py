"""Convolution, pooling and matrix products, on data whose channels come last.

An integer product gives its sums, int32 for int8 and int48 for int16, for the rule to rescale.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa.dtypes import FLOAT32, INT8, INT16, INT32, INT48, DType
from dinfer.compiler.lowering.tosa.emitter import Value
from dinfer.compiler.lowering.tosa.movement import Margins, broadcast, concat, pad, split
from dinfer.compiler.lowering.tosa.operators import MAX_WINDOW
from dinfer.ir.dialects.tosa.schema import TYPE_NAMES
from dinfer.ir.graph import Shape

_SUMS = {INT8: INT32, INT16: INT48}


@dataclass(frozen=True)
class Window:
    """One item for each spatial axis."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    margins: Margins

    def __post_init__(self) -> None:
        if min(self.kernel + self.stride + self.dilation) < 1:
            raise ValueError("a kernel, stride or dilation is less than 1")

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def flat_margins(self) -> Shape:
        return tuple(int(amount) for margin in self.margins for amount in margin)

    def same(self, sizes: Shape, extra_first: bool = False) -> "Window":
        """With the margins that give one result for each stride."""
        axes = zip(sizes, self.stride, self.spans, strict=True)
        totals = [max((size - 1) // stride * stride + span - size, 0) for size, stride, span in axes]
        halves = [(total // 2, total - total // 2) for total in totals]
        return replace(self, margins=[(b, a) if extra_first else (a, b) for a, b in halves])

    def counts(self, sizes: Shape) -> Shape:
        """How many whole windows fit."""
        axes = zip(sizes, self.margins, self.spans, self.stride, strict=True)
        counts = tuple((size + sum(margin) - span) // stride + 1 for size, margin, span, stride in axes)
        if min(counts) < 1:
            raise ValueError(f"a window of {list(self.spans)} does not fit in {list(sizes)}")
        return counts


def convolve(x: Value, weights: Value, bias: Value | None, window: Window) -> Value:
    """In two or three dimensions. Weights are [results, *kernel, channels of one group]."""
    groups, stray = divmod(x.shape[-1], weights.shape[-1])
    count = weights.shape[0]
    if stray or count % groups or x.rank != weights.rank:
        raise ValueError(f"weights of {list(weights.shape)} do not suit data of {list(x.shape)}")
    if groups == 1:
        return _slide(f"CONV{x.rank - 2}D", x, weights, bias, window, count)
    if weights.shape[-1] == 1 and x.rank == 4:
        return convolve_depthwise(x, weights.transpose(1, 2, 0, 3), bias, window)
    return _by_group(groups, x, weights, bias, partial(convolve, window=window))


def convolve_depthwise(x: Value, weights: Value, bias: Value | None, window: Window) -> Value:
    """Weights hold [*kernel, channels, multiplier], in any shape."""
    weights = weights.reshape(*window.kernel, x.shape[3], -1)
    return _slide("DEPTHWISE_CONV2D", x, weights, bias, window, math.prod(weights.shape[2:]))


def convolve_transposed(
    x: Value, weights: Value, bias: Value | None, stride: Shape, margins: Margins
) -> Value:
    """Weights are as for `convolve`. Margins are added to the full result, so negative ones crop it."""
    groups, stray = divmod(x.shape[3], weights.shape[3])
    if stray or weights.shape[0] % groups or min(stride) < 1:
        raise ValueError(f"weights of {list(weights.shape)} do not suit data of {list(x.shape)}")
    if groups > 1:
        return _by_group(
            groups, x, weights, bias, partial(convolve_transposed, stride=stride, margins=margins)
        )
    kernel = weights.shape[1:3]
    # The operator can crop by less than its kernel.
    own = [
        tuple(max(amount, 1 - size) for amount in margin)
        for size, margin in zip(kernel, margins, strict=True)
    ]
    axes = zip(x.shape[1:3], stride, kernel, own, strict=True)
    sizes = [(size - 1) * step + taps + sum(margin) for size, step, taps, margin in axes]
    result = _weighted(
        "TRANSPOSE_CONV2D",
        x,
        weights,
        bias,
        (x.shape[0], *sizes, weights.shape[0]),
        out_pad=tuple(int(amount) for margin in own for amount in margin),
        stride=stride,
    )
    return pad(result, [(0, 0), *map(tuple, np.subtract(margins, own).tolist()), (0, 0)])


def max_pool(x: Value, window: Window) -> Value:
    x, window, shape = _pooled(x, window)
    attributes = {"kernel": window.kernel, "stride": window.stride, "pad": window.flat_margins}
    return x.builder.op("MAX_POOL2D", [x], x.dtype, shape, **attributes).quantized(x.quantization)


def average_pool(x: Value, window: Window, zero_point: int = 0) -> Value:
    """Margins do not count. For int8, `zero_point` is taken off before the rounding and put back after it."""
    x, window, shape = _pooled(x, window)
    zero = x.builder.constant([zero_point], x.dtype)
    attributes = {"kernel": window.kernel, "stride": window.stride, "pad": window.flat_margins}
    sums = TYPE_NAMES[FLOAT32 if x.is_float else INT32]
    result = x.builder.op("AVG_POOL2D", [x, zero, zero], x.dtype, shape, acc_type=sums, **attributes)
    return result.quantized(x.quantization)


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's, after each operand's zero point is taken off."""
    if a.dtype != b.dtype:
        raise Refusal(f"TOSA's MATMUL cannot multiply {a.dtype} by {b.dtype}")
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ValueError(f"{list(a.shape)} cannot be multiplied by {list(b.shape)}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    depth = a.shape[-1]
    if math.prod(b.shape[:-2]) == 1:
        a, b = a.reshape(1, -1, depth), b.reshape(1, depth, -1)
    else:
        a = broadcast(a, (*batch, 1, 1)).reshape(math.prod(batch), -1, depth)
        b = broadcast(b, (*batch, 1, 1)).reshape(math.prod(batch), depth, -1)
    operands = [a, b, _zero_point(a), _zero_point(b)]
    return a.builder.op("MATMUL", operands, sum_type(a), (*a.shape[:2], b.shape[2])).reshape(*shape)


def sum_type(x: Value) -> DType:
    """That of the bias, too."""
    return _SUMS.get(x.dtype, x.dtype)


def _slide(op_type: str, x: Value, weights: Value, bias: Value | None, window: Window, count: int) -> Value:
    if max(window.spans) > MAX_WINDOW:
        raise Refusal(f"its window spans {list(window.spans)}, over TOSA's limit of {MAX_WINDOW}")
    x, window = _tiled(x, window)
    shape = (x.shape[0], *window.counts(x.shape[1:-1]), count)
    return _weighted(
        op_type,
        x,
        weights,
        bias,
        shape,
        pad=window.flat_margins,
        stride=window.stride,
        dilation=window.dilation,
    )


def _weighted(
    op_type: str, x: Value, weights: Value, bias: Value | None, shape: Shape, **options: Shape
) -> Value:
    dtype = sum_type(x)
    bias = bias or x.builder.constant([0], dtype)
    if weights.dtype != (x.dtype if x.is_float else INT8) or bias.dtype != dtype:
        raise Refusal(
            f"TOSA's {op_type} takes no {weights.dtype} weights and {bias.dtype} bias for {x.dtype}"
        )
    if bias.size not in (1, shape[-1]):
        raise ValueError(f"the bias has {bias.size} values for {shape[-1]} channels")
    operands = [x, weights, bias.reshape(-1), _zero_point(x), _zero_point(weights)]
    sums = TYPE_NAMES[FLOAT32 if x.is_float else dtype]
    return x.builder.op(op_type, operands, dtype, shape, acc_type=sums, **options)


def _by_group(
    groups: int,
    x: Value,
    weights: Value,
    bias: Value | None,
    product: Callable[[Value, Value, Value | None], Value],
) -> Value:
    """TOSA has no groups."""
    if sum_type(x) == INT48:
        raise Refusal("it has groups, and TOSA cannot join their int48 sums")
    counts = [weights.shape[0] // groups] * groups
    biases: Sequence[Value | None] = split(bias, 0, counts) if bias else [None] * groups
    parts = zip(split(x, -1, [weights.shape[-1]] * groups), split(weights, 0, counts), biases, strict=True)
    return concat([product(*operands) for operands in parts], -1)


def _pooled(x: Value, window: Window) -> tuple[Value, Window, Shape]:
    if x.rank != 4 or window.spans != window.kernel:
        raise Refusal("TOSA pools in two dimensions and with no dilation")
    x, window = _tiled(x, window)
    if any(max(margin) >= size for margin, size in zip(window.margins, window.kernel, strict=True)):
        raise Refusal("a window holds nothing but padding, which TOSA does not allow")
    return x, window, (x.shape[0], *window.counts(x.shape[1:3]), x.shape[3])


def _tiled(x: Value, window: Window) -> tuple[Value, Window]:
    """TOSA's windows must tile the padded data exactly, so what lies beyond the last is cropped."""
    sizes = x.shape[1:-1]
    axes = zip(sizes, window.margins, window.counts(sizes), window.stride, window.spans, strict=True)
    margins = [
        (before, (count - 1) * step + span - before - size) for size, (before, _), count, step, span in axes
    ]
    if any(size + min(after, 0) < 1 for size, (_, after) in zip(sizes, margins, strict=True)):
        raise Refusal("its windows hold nothing but padding")
    x = pad(x, [(0, 0), *((min(before, 0), min(after, 0)) for before, after in margins), (0, 0)])
    return x, replace(window, margins=[(max(before, 0), max(after, 0)) for before, after in margins])


def _zero_point(x: Value) -> Value:
    if x.zero_point and x.dtype != INT8:
        raise Refusal(f"an operand is {x.dtype} with a zero point, which TOSA allows only for int8")
    return x.builder.constant([x.zero_point], x.dtype)
