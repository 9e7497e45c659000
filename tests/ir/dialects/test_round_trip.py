import onnx
import pytest

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from dinfer.ir.dialects.onnx import writer as onnx_writer
from dinfer.ir.dialects.tflite import writer as tflite_writer
from dinfer.ir.graph import MappedFile
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, own_engine


def rewrite(name, folder):
    graph = read_model(corpus.path(name))
    get_dialect(graph.dialect).write(graph, folder / name)
    inputs = corpus.random_inputs(name, [graph.tensors[tensor] for tensor in graph.inputs])
    return own_engine(folder / name, inputs), own_engine(corpus.path(name), inputs)


@pytest.mark.parametrize("name", corpus.names(".tflite"))
def test_a_rewritten_tflite_model_gives_the_same_answer(name, tmp_path):
    assert_identical(*rewrite(name, tmp_path))


@pytest.mark.parametrize("name", corpus.names(".onnx"))
def test_a_rewritten_onnx_model_is_valid_and_gives_the_same_answer(name, tmp_path):
    assert_close(*rewrite(name, tmp_path))
    onnx.checker.check_model(tmp_path / name)


@pytest.mark.parametrize("name", ["mlperf_resnet8_f32.tflite", "super_resolution.onnx"])
def test_weights_kept_apart_from_the_graph_are_written_and_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(tflite_writer, "MAX_EMBEDDED_BYTES", 0)
    assert_close(*rewrite(name, tmp_path))
    original, again = read_model(corpus.path(name)), read_model(tmp_path / name)
    assert {w.digest for w in again.weights()} == {w.digest for w in original.weights()}


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8.tflite", "magika_v3_3.onnx", "silero_vad_if.onnx"])
def test_large_weights_are_references_into_the_file(name):
    large = [weight for weight in read_model(corpus.path(name)).weights() if not weight.is_small]
    assert large
    assert all(isinstance(weight.source, MappedFile) for weight in large)
