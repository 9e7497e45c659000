"""From ONNX to TOSA 1.0. Importing a module of rules adds them to the table."""

from dinfer.compiler.lowering.onnx_to_tosa import (
    activations,
    conversion,
    elementwise,
    movement,
    products,
    reductions,
    resize,
    windows,
)
from dinfer.compiler.lowering.onnx_to_tosa.node import LOWERING

__all__ = [
    "LOWERING",
    "activations",
    "conversion",
    "elementwise",
    "movement",
    "products",
    "reductions",
    "resize",
    "windows",
]
