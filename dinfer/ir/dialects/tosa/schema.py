"""What a writer needs of the flatbuffer schema of TOSA 1.0: its codes, and each operator's attributes."""

from typing import Any

import numpy as np

VERSION = (1, 0, 0)
FILE_IDENTIFIER = b"TOSA"


def _codes(names: str) -> dict[str, int]:
    return {name: code for code, name in enumerate(names.split(), start=1)}


OPERATORS = _codes(
    """ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP
    ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS
    BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER
    GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE
    REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP
    VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE"""
)
"""An operator's code is also that of its attribute table."""

TYPES = _codes("BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16")
TYPE_NAMES: dict[np.dtype[Any] | None, str] = {
    np.dtype(dtype): name
    for dtype, name in {
        "bool": "BOOL",
        "int8": "INT8",
        "uint8": "INT8",
        "int16": "INT16",
        "int32": "INT32",
        "int64": "INT48",
        "float32": "FP32",
        "float16": "FP16",
    }.items()
}
IS_SHAPE = "is_shape"
"""In the `details` of an int64 constant that is an operand of the type shape_t."""

ENUMS = {
    "acc_type": TYPES,
    "mode": _codes("NEAREST BILINEAR"),
    "nan_mode": _codes("PROPAGATE IGNORE"),
    "rounding_mode": _codes("SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND"),
}
"""By the attribute, whose value in a layer is the member's name."""

ATTRIBUTES = {
    op_type: tuple(fields.split())
    for op_types, fields in {
        "ARGMAX REDUCE_MAX REDUCE_MIN": "axis nan_mode",
        "ARITHMETIC_RIGHT_SHIFT": "round",
        "AVG_POOL2D": "kernel stride pad acc_type",
        "CLAMP": "min_val max_val nan_mode",
        "CONCAT REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM REVERSE": "axis",
        "CONV2D CONV3D DEPTHWISE_CONV2D": "pad stride dilation local_bound acc_type",
        "FFT2D": "inverse local_bound",
        "MAXIMUM MINIMUM": "nan_mode",
        "MAX_POOL2D": "kernel stride pad nan_mode",
        "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
        "RESIZE": "mode",
        "RFFT2D": "local_bound",
        "TRANSPOSE": "perms",
        "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    }.items()
    for op_type in op_types.split()
}
"""The fields of each attribute table that has any, in the schema's order."""
DEFAULTS: dict[str, Any] = {"local_bound": False, "nan_mode": "PROPAGATE"}
VALUES_OF_THE_INPUT_TYPE = ("min_val", "max_val")
