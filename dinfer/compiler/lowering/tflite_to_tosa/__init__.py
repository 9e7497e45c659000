"""From TFLite to TOSA 1.0. Importing a module of rules adds them to the table."""

from dinfer.compiler.lowering.tflite_to_tosa import (
    activations,
    conversion,
    elementwise,
    functions,
    layout,
    logic,
    normalization,
    padding,
    pooling,
    reductions,
    resize,
    sigmoids,
    slicing,
    weighted,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import LOWERING

__all__ = [
    "LOWERING",
    "activations",
    "conversion",
    "elementwise",
    "functions",
    "layout",
    "logic",
    "normalization",
    "padding",
    "pooling",
    "reductions",
    "resize",
    "sigmoids",
    "slicing",
    "weighted",
]
