"""What the specification allows of each operator. The builder refuses the rest."""

import math
from collections.abc import Mapping
from typing import Any

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT48, DType
from dinfer.ir.graph import Shape, format_shape

# The limits of the level 8K, the lowest that TOSA defines.
MAX_RANK, MAX_WINDOW, MAX_LIST, MAX_SCALE, _MAX_BYTES = 6, 8192, 64, 256, 2**31 - 1

_FLOATS = (FLOAT16, FLOAT32)
_INTEGERS = (INT8, INT16, INT32)
_FIRST_OPERAND_TYPES = {
    op_type: dtypes
    for op_types, dtypes in {
        "CEIL COS ERF EXP FFT2D FLOOR LOG POW RECIPROCAL REDUCE_PRODUCT": _FLOATS,
        "RFFT2D RSQRT SIGMOID SIN TANH": _FLOATS,
        "ABS ADD EQUAL GREATER GREATER_EQUAL MAXIMUM MINIMUM REDUCE_SUM SUB": (INT32, *_FLOATS),
        "ARGMAX AVG_POOL2D CLAMP MATMUL MAX_POOL2D RESIZE": (INT8, INT16, *_FLOATS),
        "CONV2D CONV3D DEPTHWISE_CONV2D TRANSPOSE_CONV2D": (INT8, INT16, *_FLOATS),
        "GATHER MUL NEGATE REDUCE_MAX REDUCE_MIN SCATTER": (*_INTEGERS, *_FLOATS),
        "CAST CONCAT IDENTITY PAD RESHAPE REVERSE SLICE TILE TRANSPOSE": (BOOL, *_INTEGERS, *_FLOATS),
        "ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR": _INTEGERS,
        "LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT": _INTEGERS,
        "LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR REDUCE_ALL REDUCE_ANY SELECT": (BOOL,),
        "CLZ INTDIV": (INT32,),
        "TABLE": (INT8, INT16),
        "RESCALE": (*_INTEGERS, INT48),
    }.items()
    for op_type in op_types.split()
}
COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")


def check(op_type: str, first_dtype: DType, attributes: Mapping[str, Any]) -> None:
    dtype = INT8 if attributes.get("input_unsigned") else first_dtype
    if dtype not in _FIRST_OPERAND_TYPES[op_type]:
        raise Refusal(f"TOSA's {op_type} takes no {dtype}")
    for name in ("kernel", "stride", "dilation", "pad"):
        if max(attributes.get(name, (0,))) > MAX_WINDOW:
            raise Refusal(f"its {name} is {list(attributes[name])}, over TOSA's limit of {MAX_WINDOW}")


def check_tensor(dtype: DType, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise Refusal(f"it needs a tensor with {len(shape)} axes, and TOSA allows {MAX_RANK}")
    if min(shape, default=1) < 1:
        raise Refusal(f"it has a tensor of the shape {format_shape(shape)}, and TOSA has no empty ones")
    if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
        raise Refusal(f"it needs a tensor of the shape {format_shape(shape)}, over TOSA's limit of 2 GiB")
