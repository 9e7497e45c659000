"""Published ONNX models, wholly on the reference backend, against onnxruntime."""

import pytest

from dinfer.ir.dialects.files import read_model
from tests.support import corpus
from tests.support.engines import assert_close, own_engine


def compare(backend, name, make_inputs):
    graph = read_model(corpus.path(name))
    assert backend.support(graph) == {}
    inputs = make_inputs([graph.tensors[tensor] for tensor in graph.inputs])
    expected = own_engine(corpus.path(name), inputs, reference_kernels=True)
    assert_close(backend.compile(graph).run(inputs), expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", corpus.names(".onnx"))
def test_random_input(backend, name):
    compare(backend, name, lambda infos: corpus.random_inputs(name, infos))
