"""For each operator and type, a way to draw a layer. Many are those of the lowering to ONNX."""

from dataclasses import replace

import numpy as np

from tests.support import layer_generators as shared
from tests.support.draw import TYPE_CODES, PackedOp
from tests.support.layer_generators import Generator, broadcasting, positive, shape_of, table_of
from tests.support.single_op import SingleOp, Tensor, constant, result, weight

FLOAT = "float32"
BYTES = "float32 int8 uint8"
SIGNED = "float32 int8 int16"
NUMBERS = "float32 int8 uint8 int16"
MOVABLE = "float32 int8 uint8 int32"

GENERATORS = []


def generates(ops, dtypes, steps=1, draws=2):
    def register(make):
        GENERATORS.extend(
            Generator(op, dtype, make, steps, draws) for op in ops.split() for dtype in dtypes.split()
        )
        return make

    return register


def borrow(ops, dtypes, steps=1, draws=2, constants=()):
    """`constants` are the places of operands that TOSA has to know in advance."""

    def make(draw, op):
        layer = next(g for g in shared.GENERATORS if g.op == op).make(draw, op)
        known = {name: weight(layer.feeds.pop(name)) for n in constants if (name := f"in{n}") in layer.feeds}
        layer.graph = replace(layer.graph, inputs=tuple(layer.feeds), constants=layer.graph.constants | known)
        return layer

    generates(ops, dtypes, steps, draws)(make)


borrow("CEIL COS FLOOR NEG SIN SQUARE POW REDUCE_PROD CONV_3D", FLOAT)
borrow("ABS EXP LOG RSQRT", SIGNED)
borrow("ELU SQRT", "float32 int8")
borrow("HARD_SWISH RELU_0_TO_1 RELU_N1_TO_1 PRELU LOG_SOFTMAX L2_NORMALIZATION", BYTES)
borrow("RELU RELU6 GELU", NUMBERS)
borrow("ABS NEG", "int32")
borrow("ADD SUB", MOVABLE, steps=0, draws=4)
borrow("MUL MEAN SUM", f"{NUMBERS} int32", draws=4)
borrow("SQUARED_DIFFERENCE", "float32 int8 int32", steps=0)
borrow("DIV", "float32 uint8 int32")
borrow("FLOOR_DIV FLOOR_MOD", "int32", draws=4)
borrow("ADD_N", "float32 int32")
borrow("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN", f"{NUMBERS} int32", steps=0)
borrow("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", MOVABLE)
borrow("EQUAL NOT_EQUAL", "int16")
borrow("LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY", "bool")
borrow("SELECT SELECT_V2", f"{MOVABLE} bool", steps=0)
borrow("DEQUANTIZE", "int8 uint8 int16 float16", draws=4)
borrow("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", BYTES, draws=6)
borrow("TRANSPOSE_CONV", BYTES, draws=6, constants=[0])
borrow("BATCH_MATMUL", SIGNED, draws=6)
borrow("AVERAGE_POOL_2D", NUMBERS, draws=6)
borrow("MAX_POOL_2D", NUMBERS, steps=0, draws=6)
borrow("RESIZE_BILINEAR", NUMBERS, draws=6, constants=[1])
borrow("RESIZE_NEAREST_NEIGHBOR", NUMBERS, steps=0, draws=6, constants=[1])
borrow("SHAPE SQUEEZE EXPAND_DIMS REVERSE_V2 TRANSPOSE PACK UNPACK SPLIT SPLIT_V", MOVABLE, steps=0)
borrow("RESHAPE TILE BROADCAST_TO PAD PADV2 MIRROR_PAD", MOVABLE, steps=0, constants=[1])
borrow("SLICE BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", MOVABLE, steps=0, constants=[1, 2])
borrow("STRIDED_SLICE", "float32 int8 bool", steps=0, draws=8, constants=[1, 2])
borrow("CONCATENATION", "float32 int8 int16 int32 bool", steps=0)
borrow("CONCATENATION", "uint8")
borrow("DEPTH_TO_SPACE SPACE_TO_DEPTH", BYTES, steps=0)
borrow("FILL", "float32 int8 int32 bool", steps=0, constants=[0])
borrow("GATHER_ND", MOVABLE, steps=0)
borrow("GATHER", "float32 int8 bool", steps=0, constants=[1])
borrow("LOGISTIC TANH SOFTMAX", BYTES, draws=4)


@generates("LOGISTIC TANH", "int16", draws=6)
def sigmoid_of_words(draw, op):
    about = draw.rng.choice([0.02, 0.06, 0.12, 1])
    return SingleOp(op, [draw.every_value(about)], result("int16", 2**-15))


@generates("ADD SUB", "int16", draws=6)
def sum_of_words(draw, op):
    """With `pot_scale_int16`, LiteRT cannot broadcast, and the result takes the larger operand's scale."""
    by_shifts = bool(draw.size(0, 1))
    operands = [draw.data((9, 9)), draw.data((9, 9))] if by_shifts else broadcasting(draw)
    stored = max(operands, key=lambda x: x.quantization.scales).alike() if by_shifts else draw.result()
    options = {"fused_activation_function": draw.size(0, 3), "pot_scale_int16": by_shifts}
    return SingleOp(op, operands, stored, table_of(op), **options)


@generates("SOFTMAX", "int16", draws=6)
def softmax_of_words(draw, op):
    data = draw.data((20, draw.size(1, 50)), draw.rng.choice([0.005, 0.03, 0.3]))
    return SingleOp(op, [data], result("int16", 2**-15), table_of(op), beta=draw.rng.choice([1, 0.5, 2]))


@generates("LEAKY_RELU", SIGNED, draws=6)
def leaky_relu(draw, op):
    alpha = draw.rng.choice([-0.5, 0, 0.01, 0.3, 1, 2.5])
    return SingleOp(op, [draw.every_value()], draw.result(), table_of(op), alpha=alpha)


@generates("QUANTIZE", NUMBERS, draws=6)
def quantize(draw, op):
    targets = ["int8", "int16", "int32" if draw.dtype == "int16" else "uint8"]
    other = type(draw)(draw.rng, draw.rng.choice(targets), draw.powers_of_two)
    stored = result("int32", draw.scale(1e-5)) if other.dtype == "int32" else other.result()
    return SingleOp(op, [draw.every_value()], stored)


@generates("NEG", "int8 int16", steps=0)
def negative(draw, op):
    data = Tensor(draw.every_value().value, result(draw.dtype, 0.1).quantization)
    return SingleOp(op, [data], data.alike())


@generates("DIV", "int8 int16")
def signed_division(draw, op):
    """No quotient is near zero, where LiteRT's shift overflows."""
    left, right = broadcasting(draw)
    right = positive(right)
    quarter = np.iinfo(draw.dtype).max // 4
    left = replace(left, value=np.asarray(left.value % quarter + 3 * quarter, draw.dtype))
    return SingleOp(op, [left, right], draw.result(0.1), table_of(op))


@generates("CAST", "float32 int8 uint8 int16 int32 bool", draws=6)
def cast(draw, op):
    values = draw.every_value().value
    target = draw.rng.choice(["float32", "int8", "uint8", "int16", "int32", "bool"])
    return SingleOp(op, [Tensor(values * 100 if draw.dtype == FLOAT else values)], result(target))


@generates("ARG_MAX ARG_MIN", f"{BYTES} bool")
def place_of_extreme(draw, op):
    shape = shape_of(draw)
    operands = [draw.data(shape), constant([shared.axis_of(draw, len(shape))])]
    return SingleOp(op, operands, result("int32"), table_of(op), output_type=TYPE_CODES["int32"])


@generates("GATHER", "uint8 int16", steps=0)
def gather_by_request(draw, op):
    data = draw.data(shape := shape_of(draw))
    axis = shared.axis_of(draw, len(shape))
    indices = Tensor(draw.rng.integers(0, shape[axis], shape_of(draw, 1, 2), np.int32))
    return SingleOp(op, [data, indices], data.alike(), table_of(op), axis=axis)


@generates("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV", "int16", draws=6)
def weighted_words(draw, op):
    data = draw.image(3 * (draw.rng.choice([1, 3]) if op == "CONV_2D" else 1))  # in one group or in three
    count, kernel = 3 * draw.size(1, 2), (draw.size(1, 3), draw.size(1, 3))
    shapes = {"DEPTHWISE_CONV_2D": (1, *kernel, count), "FULLY_CONNECTED": (count, 3)}
    shape, axis = shapes.get(op, (count, *kernel, 3)), 3 if op == "DEPTHWISE_CONV_2D" else 0
    bias = "int64" if op == "DEPTHWISE_CONV_2D" else draw.rng.choice(["int32", "int64"])
    operands, stored = draw.weighted(data, shape, axis, "int8", bias, per_channel=draw.size(0, 1))
    if op == "FULLY_CONNECTED":
        return PackedOp(op, operands, stored, table_of(op), fused_activation_function=draw.size(0, 3))
    options = draw.sliding(dilated=op != "TRANSPOSE_CONV")
    if op == "TRANSPOSE_CONV":
        size = constant(shared.spread_shape(draw, data, kernel, count, options))
        return SingleOp(op, [size, operands[1], data, operands[2]], stored, table_of(op), **options)
    table = "Conv2DOptions" if op == "CONV_2D" else "DepthwiseConv2DOptions"
    return SingleOp(op, operands, stored, table, **options)
