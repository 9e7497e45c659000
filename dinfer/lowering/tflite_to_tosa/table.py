"""The table, which the other modules fill."""

from dinfer.lowering import Lowering
from dinfer.lowering.tosa import TosaBuilder

LOWERING = Lowering(TosaBuilder)
rule = LOWERING.rule
