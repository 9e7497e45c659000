"""The table, which the other modules fill."""

from collections.abc import Callable

from dinfer.compiler.lowering import Lowering
from dinfer.compiler.lowering.tosa import TosaBuilder, Value
from dinfer.ir.graph import Layer

Formula = Callable[[TosaBuilder, Layer], Value]

LOWERING = Lowering(TosaBuilder)
rule = LOWERING.rule


def formula(*op_types: str) -> Callable[[Formula], Formula]:
    """Registers a rule that returns its layer's one result."""

    def register(function: Formula) -> Formula:
        rule(*op_types)(lambda builder, layer: builder.write_all(layer.outputs, [function(builder, layer)]))
        return function

    return register
