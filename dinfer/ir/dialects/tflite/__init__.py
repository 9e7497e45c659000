"""The TFLite dialect."""

from dinfer.ir.dialects.dialect import Dialect, RowIndependence
from dinfer.ir.dialects.patterns import Patterns
from dinfer.ir.dialects.tflite import (
    elementwise,
    facts,
    layout,
    precision,
    reader,
    shared_variables,
    tensors,
    variables,
    windows,
    writer,
)
from dinfer.ir.graph import Graph


class TfliteDialect(Dialect):
    name = "tflite"
    engine = "litert"
    platform = "tflite"
    patterns = Patterns(layout, elementwise, windows, precision)

    read = staticmethod(reader.read)
    write = staticmethod(writer.write)
    decode = staticmethod(tensors.decode)
    traits = staticmethod(facts.traits)
    is_identity = staticmethod(facts.is_identity)
    multiplies = staticmethod(facts.multiplies)
    typical_shapes = staticmethod(facts.typical_shapes)
    keeps_state = staticmethod(facts.keeps_state)
    expose_state = staticmethod(variables.expose_state)
    share_variables = staticmethod(shared_variables.share_variables)

    def row_independence(self, graph: Graph) -> RowIndependence:
        from dinfer.ir.dialects.tflite.rows import row_independence  # only batching needs its tables

        return row_independence(graph)
