"""Each rule on generated shapes and options. Arm's model runs it, and onnxruntime judges."""

import pytest


def sliding(node, kernel, dilated=False):
    count = len(kernel)
    options = {"strides": node.size(1, 3, count)}
    if (mode := node.pick("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) != "NOTSET":
        return options | {"auto_pad": mode}
    options["pads"] = [node.size(0, size - 1 + dilated) for size in kernel * 2]
    return options | ({"dilations": node.size(1, 2, count)} if dilated else {})


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("groups", "depth"), [(1, 3), (3, 1), (2, 2)])
def test_convolution(node, count, groups, depth):
    for _ in range(6):
        x, kernel = node.data([2, groups * depth, *node.size(5, 8, count)]), node.size(1, 3, count)
        weights = node.data([groups * node.size(1, 2), depth, *kernel])
        operands = [node.pick(weights, node.constant(weights)), node.pick(None, node.data(weights.shape[:1]))]
        node.check("Conv", x, *operands, group=groups, **sliding(node, kernel, dilated=True))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(node, count, groups):
    for _ in range(10):
        x, kernel = node.data([2, 4, *node.size(4, 6, count)]), node.size(3, 4, count)
        weights, options = node.data([4, 3, *kernel]), sliding(node, kernel)
        if "pads" in options:
            options["output_padding"] = [node.size(0, step - 1) for step in options["strides"]]
        operands = [node.pick(weights, node.constant(weights)), node.pick(None, node.data([3 * groups]))]
        node.check("ConvTranspose", x, *operands, group=groups, **options)
    node.check("ConvTranspose", x, weights, strides=[2] * count, output_shape=[2 * n for n in x.shape[2:]])
    node.check("ConvTranspose", x, weights, strides=[3] * count, pads=[5] * count + [0] * count)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("op", "options"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
    ids=["max", "average", "counting"],
)
def test_pooling(node, count, op, options):
    for _ in range(15):
        x, kernel = node.data([2, 3, *node.size(4, 9, count)]), node.size(1, 4, count)
        window = sliding(node, kernel)
        if "pads" in window:
            window["ceil_mode"] = node.size(0, 1)
        else:  # onnxruntime crops, where a stride of more than the kernel makes SAME's padding negative
            window["strides"] = list(map(min, window["strides"], kernel))
        node.check(op, x, kernel_shape=kernel, **window, **options)


def test_max_pooling_of_bytes(node):
    for dtype in ("int8", "uint8"):
        node.check("MaxPool", node.data([1, 2, 5, 5], dtype), kernel_shape=[2, 3], pads=[1, 1, 0, 2])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pooling(node, op):
    for rank in (3, 4, 5):
        node.check(op, node.data(node.shape(rank, rank)))


def test_matmul(node):
    for _ in range(20):
        batch, (rows, depth, columns) = node.shape(0, 3), node.size(1, 4, 3)
        a = node.data(node.pick([depth], *[[*node.broadcastable(batch), rows, depth]] * 3))
        b = node.data(node.pick([depth], *[[*node.broadcastable(batch), depth, columns]] * 3))
        node.check("MatMul", a, node.pick(b, node.constant(b)))


def test_gemm(node):
    for _ in range(10):
        rows, depth, columns = node.size(1, 40, 3)
        flips = {"transA": node.size(0, 1), "transB": node.size(0, 1)}
        a = node.data([depth, rows] if flips["transA"] else [rows, depth])
        b = node.data([columns, depth] if flips["transB"] else [depth, columns])
        c = node.pick(None, node.data(node.broadcastable([rows, columns])))
        factors = node.pick({}, {"alpha": 0.5, "beta": node.pick(0.0, -2.0)})
        node.check("Gemm", a, node.pick(b, node.constant(b)), c, **flips, **factors)
