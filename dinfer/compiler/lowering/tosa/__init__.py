"""What the lowerings to TOSA share: the builder, and the operations that take several operators."""

from dinfer.compiler.lowering.tosa.builder import TosaBuilder
from dinfer.compiler.lowering.tosa.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT48
from dinfer.compiler.lowering.tosa.emitter import Value

__all__ = ["BOOL", "FLOAT16", "FLOAT32", "INT8", "INT16", "INT32", "INT48", "TosaBuilder", "Value"]
