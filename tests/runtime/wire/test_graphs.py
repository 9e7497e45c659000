import pytest

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from dinfer.runtime.wire.generated.graph_pb2 import Graph
from dinfer.runtime.wire.graphs import GraphDecoder, GraphEncoder
from tests.support import corpus
from tests.support.engines import assert_identical, own_engine


@pytest.mark.parametrize("name", corpus.names())
def test_a_graph_means_the_same_after_the_wire(name, tmp_path):
    graph, encoder = read_model(corpus.path(name)), GraphEncoder(digests=True)
    message = Graph.FromString(encoder.graph(graph).SerializeToString())
    received = GraphDecoder(lambda digest, _length: encoder.weights[digest]).graph(message)
    assert received.tensors == graph.tensors
    inputs = corpus.random_inputs(name, [graph.tensors[tensor] for tensor in graph.inputs])
    answers = []
    for prefix, version in (("sent", graph), ("received", received)):
        get_dialect(graph.dialect).write(version, tmp_path / f"{prefix}_{name}")
        answers.append(own_engine(tmp_path / f"{prefix}_{name}", inputs))
    assert_identical(*answers)


def test_a_support_query_carries_no_large_weights():
    path = corpus.path("silero_vad_if.onnx")  # whose weights are inside its bodies
    assert GraphEncoder(digests=False).graph(read_model(path)).ByteSize() < path.stat().st_size / 5
