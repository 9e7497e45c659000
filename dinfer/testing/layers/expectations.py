"""What the named layers compute, in real numbers. It shares no code with any backend that it judges."""

import math
from typing import Any

import numpy as np

from dinfer.ir.graph import Array


def conv2d(x: Array, weights: Array, bias: Array | float = 0, **window: Any) -> Array:
    count, height, width, depth = weights.shape
    groups = x.shape[3] // depth
    patches = _patches(x, (height, width), 0, **window)
    patches = patches.reshape(*patches.shape[:-1], groups, depth)
    filters = weights.reshape(groups, count // groups, height, width, depth)
    sums = np.einsum("nyxhwgi,gohwi->nyxgo", patches, filters)
    return np.asarray(sums.reshape(*sums.shape[:3], count) + bias)


def depthwise_conv2d(x: Array, weights: Array, bias: Array | float = 0, **window: Any) -> Array:
    repeated = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
    return np.asarray((_patches(repeated, weights.shape[1:3], 0, **window) * weights[0]).sum((3, 4)) + bias)


def fully_connected(x: Array, weights: Array, bias: Array | float = 0) -> Array:
    return np.asarray(x @ weights.T + bias)


def max_pool2d(x: Array, size: Any, **window: Any) -> Array:
    return np.asarray(_patches(x, size, -np.inf, **{"stride": size, **window}).max((3, 4)))


def average_pool2d(x: Array, size: Any, count_padding: bool = False, **window: Any) -> Array:
    patches = _patches(x, size, 0 if count_padding else np.nan, **{"stride": size, **window})
    return np.asarray(np.nanmean(patches, (3, 4)))


def softmax(x: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(x) / np.exp(x).sum(axis, keepdims=True))


def gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)


def split(x: Array, parts: int | list[int], axis: int) -> list[Array]:
    return np.split(x, parts if isinstance(parts, int) else np.cumsum(parts)[:-1], axis)


def _patches(
    x: Array, size: Any, fill: float, stride: Any = 1, padding: Any = "valid", dilation: Any = 1
) -> Array:
    """[batch, row, column, row in the window, column in the window, channel]"""
    taps, steps, gaps = (np.broadcast_to(value, 2) for value in (size, stride, dilation))
    spans, lengths = (taps - 1) * gaps + 1, np.array(x.shape[1:3])
    if padding == "same":
        totals = np.maximum((-(-lengths // steps) - 1) * steps + spans - lengths, 0)
        padding = [(total // 2, total - total // 2) for total in totals]
    pads = np.broadcast_to(0 if padding == "valid" else padding, (2, 2))
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(spans), axis=(1, 2))
    return np.moveaxis(windows[:, :: steps[0], :: steps[1], :, :: gaps[0], :: gaps[1]], 3, 5)
