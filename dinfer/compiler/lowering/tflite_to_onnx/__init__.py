"""TFLite → ONNX. Importing a module of rules enters them in the table.

Every tensor keeps TFLite's layout. A rule for an operator that ONNX has only with the channels first puts a
transpose on either side, and the optimizer cancels those.
"""

from dinfer.compiler.lowering.tflite_to_onnx import (  # noqa: F401
    control_flow,
    convolution,
    detection,
    elementwise,
    gathering,
    layout,
    matrices,
    padding,
    pooling,
    recurrent,
    reductions,
    resize,
    slicing,
)
from dinfer.compiler.lowering.tflite_to_onnx.table import LOWERING

__all__ = ["LOWERING"]
