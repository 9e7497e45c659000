"""The ONNX dialect."""

from dinfer.ir.dialects.dialect import Dialect, RowIndependence
from dinfer.ir.dialects.onnx import facts, reader, shapes, state, tensors, writer, zipmap
from dinfer.ir.dialects.onnx.patterns import axes, elementwise, layout, precision, windows
from dinfer.ir.dialects.patterns import Patterns
from dinfer.ir.graph import Graph


class OnnxDialect(Dialect):
    name = "onnx"
    engine = "onnxruntime"
    platform = "onnx_onnxv1"
    patterns = Patterns(layout, elementwise, windows, precision)
    axes = axes

    read = staticmethod(reader.read)
    write = staticmethod(writer.write)
    decode = staticmethod(tensors.decode)
    traits = staticmethod(facts.traits)
    is_identity = staticmethod(facts.is_identity)
    multiplies = staticmethod(facts.multiplies)
    typical_shapes = staticmethod(shapes.typical_shapes)
    infer = staticmethod(shapes.infer)
    isolate_state = staticmethod(state.isolate_state)
    scores_as_tensors = staticmethod(zipmap.scores_as_tensors)

    def row_independence(self, graph: Graph) -> RowIndependence:
        from dinfer.ir.dialects.onnx.rows_extensions import row_independence  # only batching needs its tables

        return row_independence(graph)
