"""Each rule on generated shapes and options. Arm's model runs it, and onnxruntime judges."""

import numpy as np
import pytest

TYPES = ["float32", "int32", "uint8", "bool"]


@pytest.mark.parametrize("dtype", TYPES)
def test_changes_of_shape(node, dtype):
    for _ in range(3):
        x = node.data(node.shape(2, 4), dtype)
        node.check("Reshape", x, node.pick([0, -1], [-1], [x.size, 1], [0, 0, -1]))
        node.check("Flatten", x, axis=node.size(-x.ndim, x.ndim))
        node.check("Transpose", x, **node.pick({}, {"perm": node.rng.permutation(x.ndim).tolist()}))
        node.check("Unsqueeze", x, node.pick([0], [-1], [2, 0], [-2, 1]))
        node.check("Squeeze", x[None, ..., None], node.pick(None, [0], [-1], [-1, 0]))
    node.check("Unsqueeze", x, axes=[1], opset=11)
    node.check("Squeeze", x[None], axes=[0], opset=11)
    node.check("Reshape", x.ravel()[:1], node.constant(np.int64([])))


@pytest.mark.parametrize("dtype", TYPES)
def test_joining_and_repeating(node, dtype):
    for _ in range(3):
        shape = node.shape(1)
        axis = node.size(-len(shape), len(shape) - 1)
        parts = [node.data(shape, dtype).repeat(node.size(1, 3), axis) for _ in range(node.size(1, 3))]
        node.check("Concat", *parts, node.constant(parts[0]), axis=axis)
        node.check("Tile", parts[0], node.size(1, 3, len(shape)))
        node.check(
            "Expand", node.data(node.broadcastable(shape), dtype), [1, *shape[:-1], node.pick(1, shape[-1])]
        )


def test_more_parts_than_one_operator_takes(node):
    assert node.check("Concat", *(node.data([2, 1]) for _ in range(70)), axis=1) == ["CONCAT"] * 3


def test_split(node):
    x = node.data([7, 6, 7])
    node.check("Split", x, [1, 4, 2], axis=-1, outputs=3)
    node.check("Split", x, num_outputs=3, outputs=3)
    node.check("Split", x, axis=1, outputs=2, opset=13)
    node.check("Split", x, axis=1, split=[5, 1], outputs=2, opset=11)


def test_slice(node):
    tried = 0
    while tried < 25:
        x = node.data(node.size(3, 9, node.size(1, 4)), node.pick(*TYPES))
        axes = (node.rng.permutation(x.ndim)[: node.size(1, 2)] - node.pick(0, x.ndim)).tolist()
        starts, ends = (node.size(-11, 11, len(axes)) for _ in range(2))
        steps = [node.pick(1, 1, 2, 3, -1, -2, 20) for _ in axes]
        if all(range(x.shape[a])[s:e:t] for a, s, e, t in zip(axes, starts, ends, steps, strict=True)):
            node.check("Slice", x, starts, ends, axes, steps)
            tried += 1
    node.check("Slice", x, [-1], [-(2**63)], [0], [-1])
    node.check("Slice", x, [-99], [-100], [0], [-1])
    node.check("Slice", x, [1], [2**63 - 1])
    node.check("Slice", x, starts=[1], ends=[-1], opset=9)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(node, mode):
    for dtype in ("float32", "float32", "int32", "uint8", "uint8"):
        x = node.data(node.size(4, 6, node.size(1, 4)), dtype)
        value = node.pick(None, node.data((), dtype), node.data((), dtype)[()])
        node.check("Pad", x, node.size(-1 if mode == "constant" else 0, 3, 2 * x.ndim), value, mode=mode)
    node.check("Pad", x, [2, 1], None, [-1], mode=mode)
    node.check("Pad", node.data([4, 6]), [0, -1, 0, 2], mode=mode)
    if mode != "wrap":
        node.check("Pad", node.data([4, 4]), pads=[1, 0, 2, 3], value=1.5, mode=mode, opset=10)


@pytest.mark.parametrize("dtype", TYPES)
def test_gather(node, dtype):
    for _ in range(5):
        x = node.data(node.shape(1, 4), dtype)
        axis = node.size(-x.ndim, x.ndim - 1)
        indices = node.rng.integers(-x.shape[axis], x.shape[axis], node.shape(0, 2))
        node.check("Gather", x, node.pick(np.asarray(indices, np.int32), node.constant(indices)), axis=axis)


def test_blocks(node):
    for block in (1, 2, 3):
        x = node.data([2, 2 * block**2, 2 * block, 3 * block])
        node.check("SpaceToDepth", x, blocksize=block)
        for mode in ("DCR", "CRD"):
            node.check("DepthToSpace", x, blocksize=block, mode=mode)


TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize(node, mode, transformation):
    for _ in range(10):
        x = node.data([2, 3, *node.size(1, 9, 2)])
        scales = np.float32([1, 1, *(node.pick(1, 2, 3, 1.5, 1.7, 0.6 if n > 1 else 4) for n in x.shape[2:])])
        target = node.pick([node.constant(scales)], [None, [2, 3, *node.size(1, 12, 2)]])
        rounding = node.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
        node.check("Resize", x, None, *target, mode=mode, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_other_forms_of_resize(node, mode):
    x, doubled = node.data([1, 2, 3, 4]), node.constant(np.float32([1, 1, 2, 2]))
    assert node.check("Upsample", x, doubled, mode=mode, opset=9) == ["TRANSPOSE", "RESIZE", "TRANSPOSE"]
    node.check("Upsample", x, scales=[1.0, 1.0, 1.5, 3.0], mode=mode, opset=7)
    node.check("Resize", x, node.constant(np.float32([1, 1, 0.7, 0.6])), mode=mode, opset=10)
    node.check("Resize", x, None, None, [5, 7], axes=[3, 2], mode=mode)
    node.check("Resize", node.data([1, 1, 3, 4, 2]), None, None, [1, 1, 5, 3, 4], mode=mode)
    node.check("Resize", node.data([1, 1, 40, 2]), None, None, [1, 1, 2, 600], mode=mode)
