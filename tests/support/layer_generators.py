"""For each TFLite operator, a way to draw a layer with random shapes, options and values."""

from dataclasses import dataclass, replace

import numpy as np

from tests.support.draw import SAME, TYPE_CODES, PackedOp
from tests.support.single_op import SingleOp, Tensor, constant, random, result

FLOAT, SIGNED = "float32", "float32 int8"
NUMBERS = "float32 int8 uint8"
MOVABLE = "float32 int8 int32"


@dataclass(frozen=True)
class Generator:
    op: str
    dtype: str
    make: object
    steps: int
    """How far a quantized result may be from LiteRT's."""
    draws: int


GENERATORS = []


def generates(ops, dtypes, steps=1, draws=2):
    def register(make):
        GENERATORS.extend(
            Generator(op, dtype, make, steps, draws) for op in ops.split() for dtype in dtypes.split()
        )
        return make

    return register


def moves(ops, dtypes=MOVABLE, draws=2):
    return generates(ops, dtypes, 0, draws)


def table_of(op):
    return op.title().replace("_", "") + "Options"


def shape_of(draw, least_rank=1, most_rank=4):
    return [draw.size(1, 5) for _ in range(draw.size(least_rank, most_rank))]


def axis_of(draw, rank):
    return draw.size(-rank, rank - 1)


def numbers(draw, values, dtype="int32"):
    """A list that is a constant, or else an input."""
    return constant(values, dtype).as_constant(draw.size(0, 1))


def alike(draw, like, shape):
    return replace(like, value=draw.data(shape).value)


def broadcasting(draw):
    shape = shape_of(draw)
    other = [draw.rng.choice([1, size]) for size in shape[draw.size(0, len(shape)) :]]
    pair = [draw.data(shape), draw.data(other).as_constant(draw.size(0, 1))]
    return pair[:: draw.rng.choice([1, -1])]


def positive(tensor):
    zero = tensor.quantization.zero_points[0] if tensor.quantization else 0
    values = np.maximum(tensor.value, zero + 1) if tensor.value.dtype.kind != "f" else abs(tensor.value) + 0.1
    return replace(tensor, value=np.asarray(values, tensor.value.dtype))


def in_steps_of(draw, scale, zero):
    """The quantization that LiteRT demands of some results. `zero` is for int8."""
    return result(draw.dtype, scale, zero + 128 * (draw.dtype == "uint8"))


@generates("CEIL COS FLOOR NEG ROUND SIGN SIN SQUARE", FLOAT)
@generates("ABS ELU EXP LOG", SIGNED)
@generates("HARD_SWISH RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", NUMBERS)
def unary(draw, op):
    data = draw.every_value()
    return SingleOp(op, [positive(data) if op == "LOG" and draw.dtype == FLOAT else data], draw.result())


@generates("RSQRT SQRT", SIGNED)
def root(draw, op):
    return SingleOp(op, [positive(draw.every_value())], draw.result(0.02))


@generates("LOGISTIC TANH", NUMBERS)
def sigmoid(draw, op):
    output = in_steps_of(draw, 1 / 256, -128) if op == "LOGISTIC" else in_steps_of(draw, 1 / 128, 0)
    return SingleOp(op, [draw.every_value()], output)


@generates("LEAKY_RELU", NUMBERS)
def leaky_relu(draw, op):
    return SingleOp(op, [draw.every_value()], draw.result(), table_of(op), alpha=draw.rng.uniform(0, 1.5))


@generates("GELU", NUMBERS)
def gelu(draw, op):
    return SingleOp(op, [draw.every_value()], draw.result(), table_of(op), approximate=draw.size(0, 1))


@generates("PRELU", NUMBERS)
def prelu(draw, op):
    slopes = draw.data((1, 1, 3), 0.005).as_constant(draw.size(0, 1))
    return SingleOp(op, [draw.image(3), slopes], draw.result())


@generates("ADD MUL SUB", f"{NUMBERS} int32")
def arithmetic(draw, op):
    activation = draw.size(0, 3)
    return SingleOp(op, broadcasting(draw), draw.result(), table_of(op), fused_activation_function=activation)


@generates("SQUARED_DIFFERENCE", "float32 int8 int32")
def squared_difference(draw, op):
    return SingleOp(op, broadcasting(draw), draw.result(0.3))


@generates("DIV", "float32 uint8 int32")
@generates("FLOOR_DIV FLOOR_MOD", "float32 int32")
def division(draw, op):
    left, right = broadcasting(draw)
    right = positive(right)
    if right.quantization:  # where a quotient is below half a step, LiteRT's shift overflows
        left = replace(left, value=np.asarray(left.value | 248))
        right = replace(right, value=np.asarray(right.value % 15 + right.quantization.zero_points[0] + 1))
        return SingleOp(op, [left, right], draw.result(0.2), table_of(op))
    signs = draw.rng.choice([-1, 1], right.value.shape)
    right = replace(right, value=np.asarray(right.value * signs, draw.dtype))
    return SingleOp(op, [left, right], draw.result(), table_of(op))


@generates("POW", FLOAT)
def power(draw, op):
    left, right = broadcasting(draw)
    return SingleOp(op, [positive(left), right], result())


@generates("ADD_N", "float32 int32")
def add_many(draw, op):
    shape = shape_of(draw)
    return SingleOp(op, [draw.data(shape) for _ in range(draw.size(2, 4))], draw.result())


@moves("BITWISE_XOR", "int32")
@moves("MAXIMUM MINIMUM", f"{MOVABLE} int16")
def of_stored_values(draw, op):
    left, right = broadcasting(draw)
    return SingleOp(op, [left, replace(right, quantization=left.quantization)], left.alike())


@generates("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", "float32 int8 int32")
def comparison(draw, op):
    left, right = (replace(x, value=np.asarray((x.value % 3).round())) for x in broadcasting(draw))
    right = replace(right, quantization=left.quantization) if draw.size(0, 1) else right
    return SingleOp(op, [left, right], result("bool"))


@generates("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", "bool")
def logical(draw, op):
    return SingleOp(op, [draw.data(5)] if op == "LOGICAL_NOT" else broadcasting(draw), result("bool"))


@moves("SELECT SELECT_V2", f"{MOVABLE} bool")
def select(draw, op):
    shape = [*shape_of(draw, 1, 3), 2]  # of one element, LiteRT keeps the shape that the file has
    flags = shape if draw.size(0, 1) else shape[:1] if op == "SELECT" else shape[1:]
    then = draw.data(shape)
    return SingleOp(op, [random(draw.rng, flags, "bool"), then, alike(draw, then, shape)], then.alike())


@generates("CAST", "float32 int32 uint8 bool")
def cast(draw, op):
    data = draw.data(shape_of(draw))
    data = Tensor(data.value * 100 if draw.dtype == FLOAT else data.value)
    return SingleOp(
        op, [data], result(draw.rng.choice(["float32", "int8", "uint8", "int32", "int64", "bool"]))
    )


@generates("QUANTIZE", NUMBERS)
def quantize(draw, op):
    dtype = draw.rng.choice(["int8", "uint8"])
    return SingleOp(op, [draw.every_value()], result(dtype, draw.scale(0.04), 5 + 128 * (dtype == "uint8")))


@generates("DEQUANTIZE", "int8 uint8 int16 float16")
def dequantize(draw, op):
    shape = shape_of(draw)
    by_channel = draw.dtype == "int8" and draw.size(0, 1)
    data = draw.weights(shape, "int8", draw.size(0, len(shape) - 1)) if by_channel else draw.data(shape)
    return SingleOp(op, [data.as_constant(draw.size(0, 1))], result())


def weighted(draw, data, shape, axis):
    """For int8, the weights may have four bits."""
    weights = "int4" if draw.dtype == "int8" and len(shape) == 2 and not draw.size(0, 3) else draw.dtype
    return draw.weighted(data, shape, axis, weights, "int32", per_channel=draw.size(0, 1))


@generates("CONV_2D", NUMBERS, draws=6)
def conv_2d(draw, op):
    groups, depth = draw.rng.choice([1, 1, 3]), draw.size(1, 4)
    shape = (groups * draw.size(1, 4), draw.size(1, 4), draw.size(1, 3), depth)
    tensors = weighted(draw, draw.image(groups * depth), shape, 0)
    return SingleOp(op, *tensors, "Conv2DOptions", **draw.sliding(dilated=True))


@generates("DEPTHWISE_CONV_2D", NUMBERS, draws=6)
def depthwise_conv_2d(draw, op):
    channels, multiplier = draw.size(1, 5), draw.size(1, 2)
    tensors = weighted(
        draw, draw.image(channels), (1, draw.size(1, 4), draw.size(1, 3), channels * multiplier), 3
    )
    options = draw.sliding(dilated=True) | {"depth_multiplier": multiplier}
    return SingleOp(op, *tensors, "DepthwiseConv2DOptions", **options)


def spread_shape(draw, data, window, channels, options):
    """Any of those that the forward convolution would turn into the data's."""
    lengths = []
    for length, taps, axis in zip(data.value.shape[1:-1], window, "dhw"[-len(window) :], strict=True):
        stride, gap = options[f"stride_{axis}"], options.get(f"dilation_{axis}_factor", 1)
        least = 1 if options["padding"] == SAME else (taps - 1) * gap + 1
        lengths.append((length - 1) * stride + least + draw.size(0, stride - 1))
    return [len(data.value), *lengths, channels]


@generates("TRANSPOSE_CONV", NUMBERS, draws=6)
def transpose_conv(draw, op):
    shape, options = [draw.size(1, 4) for _ in range(4)], draw.sliding()
    (data, filters, bias), output = weighted(draw, draw.image(shape[3]), shape, 0)
    size = numbers(draw, spread_shape(draw, data, shape[1:3], shape[0], options))
    return SingleOp(op, [size, filters, data, bias][: draw.size(3, 4)], output, table_of(op), **options)


@generates("CONV_3D CONV_3D_TRANSPOSE", FLOAT)
def conv_3d(draw, op):
    window, options = [draw.size(1, 3) for _ in range(3)], draw.sliding("dhw", dilated=True)
    data, bias = draw.data((2, 5, 6, 7, 2)), [draw.data(3)] * draw.size(0, 1)
    operands = [data, draw.data((*window, 2, 3)).as_constant()]
    if op == "CONV_3D_TRANSPOSE":
        operands = [
            numbers(draw, spread_shape(draw, data, window, 3, options)),
            draw.data((*window, 3, 2)),
            data,
        ]
    return SingleOp(op, operands + bias, result(), "Conv3DOptions", **options)


@generates("L2_POOL_2D", FLOAT)
@generates("AVERAGE_POOL_2D MAX_POOL_2D", NUMBERS, draws=6)
def pool(draw, op):
    data = draw.image(3)
    size = (draw.size(1, 4), draw.size(1, 4)) if draw.size(0, 3) else data.value.shape[1:3]
    options = draw.sliding() | {"filter_height": size[0], "filter_width": size[1]}
    return SingleOp(op, [data], data.alike(), "Pool2DOptions", **options)


@generates("FULLY_CONNECTED", NUMBERS, draws=6)
def fully_connected(draw, op):
    depth = draw.size(1, 40)
    operands, output = weighted(draw, draw.data((*shape_of(draw, 0, 3), depth)), (draw.size(1, 30), depth), 0)
    options = {"keep_num_dims": draw.size(0, 1), "fused_activation_function": draw.size(0, 3)}
    return PackedOp(
        op, operands if draw.size(0, 2) else [*operands[:2], None], output, table_of(op), **options
    )


@generates("BATCH_MATMUL", SIGNED, draws=6)
def batch_matmul(draw, op):
    (rows, depth, columns), adj_x, adj_y = draw.rng.integers(1, 12, 3), draw.size(0, 1), draw.size(0, 1)
    left = draw.data([2, 1][draw.size(0, 2) :] + [rows, depth][:: 1 - 2 * adj_x])
    right = draw.data([3][draw.size(0, 1) :] + [depth, columns][:: 1 - 2 * adj_y], 0.01)
    operands = [left, right.as_constant(draw.size(0, 1))]
    return SingleOp(op, operands, draw.result(0.1), "BatchMatMulOptions", adj_x=adj_x, adj_y=adj_y)


@moves("RESIZE_NEAREST_NEIGHBOR", NUMBERS, draws=6)
@generates("RESIZE_BILINEAR", NUMBERS, draws=6)
def resize(draw, op):
    data, alignment = draw.image(2), draw.size(0, 2)
    is_multiple = draw.size(0, 1)
    size = [old * draw.size(1, 4) if is_multiple else draw.size(1, 40) for old in data.value.shape[1:3]]
    options = {"align_corners": alignment == 1, "half_pixel_centers": alignment == 2}
    return SingleOp(
        op, [data, constant(size).as_constant(draw.size(0, 3))], data.alike(), table_of(op), **options
    )


@generates("REDUCE_ALL REDUCE_ANY", "bool")
@generates("REDUCE_PROD", FLOAT)
@moves("REDUCE_MAX REDUCE_MIN")
@generates("MEAN SUM", f"{NUMBERS} int32")
def reduction(draw, op):
    data = draw.data(shape := shape_of(draw))
    axes = constant([axis_of(draw, len(shape)) for _ in range(draw.size(0, 3))])
    output = draw.result() if op in ("MEAN", "SUM") else data.alike()
    return SingleOp(op, [data, axes], output, "ReducerOptions", keep_dims=draw.size(0, 1))


@generates("ARG_MAX ARG_MIN", f"{MOVABLE} bool")
def index_of_extreme(draw, op):
    shape, dtype = shape_of(draw), draw.rng.choice(list(TYPE_CODES))
    operands = [draw.data(shape), constant([axis_of(draw, len(shape))])]
    return SingleOp(op, operands, result(dtype), table_of(op), output_type=TYPE_CODES[dtype])


@generates("CUMSUM", "float32 int32")
def cumulative_sum(draw, op):
    shape, options = shape_of(draw), {"exclusive": draw.size(0, 1), "reverse": draw.size(0, 1)}
    operands = [draw.data(shape), numbers(draw, axis_of(draw, len(shape)))]
    return SingleOp(op, operands, draw.result(), table_of(op), **options)


@generates("SOFTMAX", NUMBERS)
def softmax(draw, op):
    data, beta = draw.data([*shape_of(draw, 0, 3), draw.size(1, 50)]), draw.rng.choice([1, 1, 0.5, 2])
    return SingleOp(op, [data], in_steps_of(draw, 1 / 256, -128), table_of(op), beta=beta)


@generates("LOG_SOFTMAX", NUMBERS)
def log_softmax(draw, op):
    return SingleOp(op, [draw.data(shape_of(draw))], in_steps_of(draw, 1 / 16, 127))


@generates("L2_NORMALIZATION", NUMBERS)
def l2_normalization(draw, op):
    return SingleOp(op, [draw.data(shape_of(draw))], in_steps_of(draw, 1 / 128, 0), "L2NormOptions")


@moves("SHAPE RANK")
def about_the_shape(draw, op):
    return SingleOp(
        op, [draw.data(shape_of(draw))], result("int32"), "ShapeOptions", out_type=TYPE_CODES["int32"]
    )


@moves("RESHAPE")
def reshape(draw, op):
    data = draw.data(shape := shape_of(draw))
    target = [-1, *draw.rng.permutation(shape)[draw.size(0, len(shape)) :].tolist()]
    if draw.size(0, 2):
        return SingleOp(op, [data, numbers(draw, target)], data.alike())
    return SingleOp(op, [data], data.alike(), table_of(op), new_shape=tuple(target))


@moves("SQUEEZE")
def squeeze(draw, op):
    data, axes = draw.data((1, draw.size(1, 3), 1, 2)), [(), (0,), (-2, 0)][draw.size(0, 2)]
    return SingleOp(op, [data], data.alike(), table_of(op), squeeze_dims=axes)


@moves("EXPAND_DIMS REVERSE_V2")
def on_one_axis(draw, op):
    data = draw.data(shape := shape_of(draw))
    return SingleOp(op, [data, constant([axis_of(draw, len(shape) + (op == "EXPAND_DIMS"))])], data.alike())


@moves("TRANSPOSE")
def transpose(draw, op):
    data = draw.data(shape := shape_of(draw, 1, 5))
    return SingleOp(op, [data, constant(draw.rng.permutation(len(shape)))], data.alike())


@generates("CONCATENATION", "uint8")
@moves("CONCATENATION", "float32 int8 int32 bool")
def concatenation(draw, op):
    """Only uint8 parts may have scales of their own."""
    parts, shape = [], shape_of(draw)
    axis = axis_of(draw, len(shape))
    for _ in range(draw.size(1, 3)):
        shape[axis] = draw.size(1, 3)
        parts.append(alike(draw, parts[0], shape) if parts and draw.dtype != "uint8" else draw.data(shape))
    return SingleOp(op, parts, parts[0].alike(), table_of(op), axis=axis)


@moves("PACK")
def pack(draw, op):
    first, count = draw.data(shape := shape_of(draw, 0, 3)), draw.size(1, 3)
    options = {"axis": axis_of(draw, len(shape) + 1), "values_count": count}
    return SingleOp(
        op, [alike(draw, first, shape) for _ in range(count)], first.alike(), table_of(op), **options
    )


@moves("TILE")
def tile(draw, op):
    data = draw.data(shape := shape_of(draw))
    return SingleOp(op, [data, numbers(draw, draw.rng.integers(1, 4, len(shape)))], data.alike())


@moves("BROADCAST_TO")
def broadcast_to(draw, op):
    shape = shape_of(draw)
    data = draw.data([draw.rng.choice([1, size]) for size in shape[draw.size(0, 1) :]])
    return SingleOp(op, [data, numbers(draw, shape)], data.alike()).with_details(version=2)


@moves("FILL", "float32 int8 int32 bool")
def fill(draw, op):
    value = draw.data(())
    return SingleOp(op, [numbers(draw, shape_of(draw)), value], value.alike())


@moves("ZEROS_LIKE", "float32 int32")
def zeros_like(draw, op):
    return SingleOp(op, [draw.data(shape_of(draw))], draw.result())


@moves("RANGE", "float32 int32")
def arange(draw, op):
    start, step = draw.size(-5, 5), draw.rng.choice([-2, 1, 3])
    bounds = (start, start + np.sign(step) * draw.size(1, 20), step)
    return SingleOp(op, [numbers(draw, bound, draw.dtype) for bound in bounds], draw.result())


@moves("DEPTH_TO_SPACE SPACE_TO_DEPTH", NUMBERS)
def blocks_and_depth(draw, op):
    block = draw.size(1, 3)
    data = draw.data((2, block * draw.size(1, 3), block * 2, block**2 * draw.size(1, 2)))
    return SingleOp(op, [data], data.alike(), table_of(op), block_size=block)


@moves("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND")
def blocks_and_batch(draw, op):
    blocks = draw.rng.integers(1, 4, draw.size(1, 2))
    edges = draw.rng.integers(0, 2, (len(blocks), 2))
    shape = (2 * blocks.prod(), *[3] * len(blocks)) if op[0] == "B" else (2, *(3 * blocks - edges.sum(1)))
    data = draw.data((*shape, 2))
    return SingleOp(op, [data, constant(blocks), numbers(draw, edges)], data.alike())


@moves("PAD PADV2", f"{NUMBERS} int32")
def pad(draw, op):
    data = draw.data(shape := shape_of(draw))
    value = [alike(draw, data, 1).as_constant(draw.size(0, 1))] if op == "PADV2" else []
    return SingleOp(op, [data, numbers(draw, draw.rng.integers(0, 3, (len(shape), 2))), *value], data.alike())


@moves("MIRROR_PAD")
def mirror_pad(draw, op):
    data, mode = draw.data(shape := shape_of(draw)), draw.size(0, 1)
    pads = constant([[draw.size(0, size - 1 + mode) for _ in range(2)] for size in shape])
    return SingleOp(op, [data, pads], data.alike(), table_of(op), mode=mode)


@moves("SLICE")
def slice_by_sizes(draw, op):
    data = draw.data(shape := shape_of(draw))
    begins = [draw.size(0, size - 1) for size in shape]
    sizes = [draw.size(0, size - begin) or -1 for size, begin in zip(shape, begins, strict=True)]
    return SingleOp(op, [data, numbers(draw, begins), numbers(draw, sizes)], data.alike())


@moves("STRIDED_SLICE", draws=6)
def strided_slice(draw, op):
    data, count = draw.data([draw.size(3, 5) for _ in range(4)]), draw.size(1, 4)
    strides = draw.rng.choice([-2, -1, 1, 1, 2], count)
    masks = {name: draw.size(0, 2**count - 1) for name in ("begin_mask", "end_mask")}
    special = draw.rng.choice(["shrink_axis_mask", "shrink_axis_mask", "new_axis_mask", "ellipsis_mask"])
    masks[special] = 1 << (place := draw.size(0, count - 1))
    strides[place] = 1
    # No range is empty, since LiteRT hands out no empty tensor.
    low, high = draw.rng.choice([0, 1, -5], count), draw.rng.choice([-1, 2, 9], count)
    low[place] = draw.size(-3, 2)
    begins, ends = np.where(strides > 0, low, high), np.where(strides > 0, high, low)
    operands = [data, numbers(draw, begins), numbers(draw, ends), constant(strides)]
    return SingleOp(op, operands, data.alike(), table_of(op), **masks)


def slice_by_lengths(is_constant):
    """A STRIDED_SLICE whose ends count from its begins, and those from either end of their axes."""
    data = Tensor(np.arange(64, dtype=np.float32).reshape(4, 4, 4))
    bounds = [constant(each).as_constant(is_constant) for each in ([-2, -3, 1], [2, 1, 3])]
    return SingleOp(
        "STRIDED_SLICE", [data, *bounds, constant([1, 1, 1])], result(), "StridedSliceOptions", offset=True
    )


@moves("SPLIT SPLIT_V UNPACK")
def split(draw, op):
    shape, count = shape_of(draw), draw.size(1, 3)
    axis = axis_of(draw, len(shape))
    shape[axis] = count if op == "UNPACK" else 2 * count
    data = draw.data(shape)
    if op == "UNPACK":
        return SingleOp(op, [data], [data.alike()] * count, table_of(op), num=count, axis=axis)
    sizes = constant(draw.rng.permutation([-1] + [1] * (count - 1)))
    operands = [constant(axis), data] if op == "SPLIT" else [data, sizes, constant(axis)]
    return SingleOp(op, operands, [data.alike()] * count, table_of(op), num_splits=count)


@moves("GATHER")
def gather(draw, op):
    data = draw.data(shape := shape_of(draw, 2))
    batch_rank = draw.size(0, 1)
    axis = batch_rank or axis_of(draw, len(shape))
    indices = draw.rng.integers(0, shape[axis], shape[:batch_rank] + shape_of(draw, batch_rank, 2))
    operands = [data, numbers(draw, indices, draw.rng.choice(list(TYPE_CODES)))]
    return SingleOp(op, operands, data.alike(), table_of(op), axis=axis, batch_dims=batch_rank)


@moves("SCATTER_ND", "float32 int32")
@moves("GATHER_ND")
def at_coordinates(draw, op):
    shape = shape_of(draw)
    depth, count = draw.size(1, len(shape)), draw.size(1, 6)
    indices = numbers(draw, draw.rng.integers(0, shape[:depth], (count, depth)))
    data = draw.data(shape if op == "GATHER_ND" else [count, *shape[depth:]])
    return SingleOp(
        op, [data, indices] if op == "GATHER_ND" else [indices, data, constant(shape)], data.alike()
    )


@moves("EMBEDDING_LOOKUP", "float32 int8")
def embedding_lookup(draw, op):
    table = draw.weights((9, draw.size(1, 6)), draw.dtype, [None, 0][draw.size(0, 1)]).as_constant()
    return SingleOp(op, [Tensor(draw.rng.integers(0, 9, 5, np.int32)), table], result())


@moves("DYNAMIC_UPDATE_SLICE", "float32 int8 int32")
def dynamic_update_slice(draw, op):
    data = draw.data(shape := shape_of(draw))
    update = alike(draw, data, [draw.size(1, size) for size in shape])
    return SingleOp(op, [data, update, numbers(draw, draw.rng.integers(-1, 5, len(shape)))], data.alike())


@moves("ONE_HOT", "float32 int32 bool")
def one_hot(draw, op):
    shape = shape_of(draw, 1, 3)
    indices = Tensor(draw.rng.integers(-1, 6, shape, np.int32))
    operands = [indices, numbers(draw, 5), draw.data(()), draw.data(())]
    return SingleOp(op, operands, draw.result(), table_of(op), axis=draw.size(-1, len(shape)))


@moves("WHERE", "bool")
def where(draw, op):
    return SingleOp(op, [draw.data([20, *shape_of(draw, 1, 2)])], result("int64"))


@moves("TOPK_V2")
def top_k(draw, op):
    data = draw.data([*shape_of(draw, 0, 2), 60])
    return SingleOp(op, [data, numbers(draw, draw.size(1, 60))], [data.alike(), result("int32")])
