"""Convolution and pooling. TOSA has channels last, and the transposes between two such layers cancel."""

from dataclasses import replace

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import Value, movement, windows
from dinfer.compiler.lowering.tosa.windows import Window
from dinfer.ir.graph import Shape


@rule("Conv")
def convolution(node: Node) -> Value:
    x, weights = _channels_last(node.x), _channels_last(node.input(1))
    if x.shape[-1] != weights.shape[-1] * node.get("group", 1):
        raise ValueError(f"weights of {list(node.input(1).shape)} do not suit data of {list(node.x.shape)}")
    return _channels_first(
        node, windows.convolve(x, weights, node.optional(2), _window(node, weights.shape[1:-1]))
    )


@rule("ConvTranspose")
def transposed_convolution(node: Node) -> Value:
    x, weights, groups = _channels_last(node.x), _channels_last(node.input(1)), node.get("group", 1)
    window = _window(node, weights.shape[1:-1])
    if x.rank != 4 or window.spans != window.kernel:
        raise Refusal("TOSA's transposed convolution has two dimensions and no dilation")
    if x.shape[3] != weights.shape[0]:
        raise ValueError(f"weights of {list(node.input(1).shape)} do not suit data of {list(node.x.shape)}")
    by_group = weights.reshape(groups, -1, *weights.shape[1:]).transpose(0, 4, 2, 3, 1)
    weights = by_group.reshape(-1, *by_group.shape[2:])
    extras = _for_each_axis(node, "output_padding", 0)
    crops = _transposed_crops(node, x.shape[1:3], window, extras)
    margins = [(-before, extra - after) for (before, after), extra in zip(crops, extras, strict=True)]
    return _channels_first(
        node, windows.convolve_transposed(x, weights, node.optional(2), window.stride, margins)
    )


def _transposed_crops(node: Node, sizes: Shape, window: Window, extras: Shape) -> movement.Margins:
    mode, stated = node.get("auto_pad", "NOTSET"), node.get("output_shape")
    if not stated and not mode.startswith("SAME"):
        return window.margins
    wanted = [size * step for size, step in zip(sizes, window.stride, strict=True)]
    if stated:
        wanted = stated[-2:] if node.x.rank > 3 else [1, stated[-1]]
    axes = zip(sizes, window.stride, window.kernel, extras, wanted, strict=True)
    totals = [(size - 1) * step + taps + extra - result for size, step, taps, extra, result in axes]
    if min(totals) < 0:
        raise Refusal("its result is larger than its windows reach, where engines disagree")
    return [(n // 2, n - n // 2) if mode == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals]


@rule("MaxPool")
def max_pool(node: Node) -> Value:
    node.ignore("storage_order")  # that of the indices
    x, window = _channels_last(node.x), _window(node, _for_each_axis(node, "kernel_shape", 1))
    return _channels_first(node, windows.max_pool(x, _with_overhang(node, x, window)))


@rule("AveragePool")
def average_pool(node: Node) -> Value:
    x, window = _channels_last(node.x), _window(node, _for_each_axis(node, "kernel_shape", 1))
    whole = _with_overhang(node, x, window)
    if node.get("count_include_pad"):  # the padding counts, but not the overhang
        x = movement.pad(x, [(0, 0), *window.margins, (0, 0)])
        pairs = zip(whole.margins, window.margins, strict=True)
        whole = replace(whole, margins=[(0, outer[1] - inner[1]) for outer, inner in pairs])
    return _channels_first(node, windows.average_pool(x, whole))


def _with_overhang(node: Node, x: Value, window: Window) -> Window:
    """With `ceil_mode` a last window may reach beyond the padding, if it starts before that."""
    if not node.get("ceil_mode"):
        return window
    if node.get("auto_pad", "NOTSET") != "NOTSET":
        raise Refusal("it has both ceil_mode and auto_pad, on which engines disagree")
    margins = []
    for size, (before, after), span, step in zip(
        x.shape[1:-1], window.margins, window.spans, window.stride, strict=True
    ):
        last = -(-(size + before + after - span) // step) * step
        margins.append((before, last + span - size - before if last < size + before else after))
    return replace(window, margins=margins)


def _window(node: Node, kernel: Shape) -> Window:
    if node.get("kernel_shape") and _for_each_axis(node, "kernel_shape", 1) != kernel:
        raise ValueError("its kernel_shape is not that of its weights")
    count = node.x.rank - 2
    pads = node.get("pads", (0,) * 2 * count)
    margins = [(0, 0)] * (count == 1) + list(zip(pads[:count], pads[count:], strict=True))
    window = Window(kernel, _for_each_axis(node, "strides", 1), _for_each_axis(node, "dilations", 1), margins)
    match node.get("auto_pad", "NOTSET"):
        case "SAME_UPPER" | "SAME_LOWER" as mode:
            return window.same(_channels_last(node.x).shape[1:-1], extra_first=mode == "SAME_LOWER")
        case "VALID":
            return replace(window, margins=[(0, 0)] * len(kernel))
    return window


def _for_each_axis(node: Node, name: str, default: int) -> Shape:
    count = node.x.rank - 2
    return (default,) * (count == 1) + tuple(node.get(name, (default,) * count))


def _channels_last(x: Value) -> Value:
    """One spatial axis becomes the width of an image of one row."""
    if not 3 <= x.rank <= 5:
        raise Refusal(f"it has {x.rank - 2} spatial axes, and TOSA's windows have up to 3")
    x = x.transpose(0, *range(2, x.rank), 1)
    return x.reshape(x.shape[0], 1, *x.shape[1:]) if x.rank == 3 else x


def _channels_first(node: Node, y: Value) -> Value:
    y = y.reshape(y.shape[0], *y.shape[2:]) if node.x.rank == 3 else y
    return y.transpose(0, y.rank - 1, *range(1, y.rank - 1))
