"""From TFLite to TOSA 1.0. Importing a module of rules adds them to the table."""

from dinfer.lowering.tflite_to_tosa import activations, conversion, movement, pooling
from dinfer.lowering.tflite_to_tosa.table import LOWERING

__all__ = ["LOWERING", "activations", "conversion", "movement", "pooling"]
