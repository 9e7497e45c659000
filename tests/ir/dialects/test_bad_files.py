import os
import pickle

import flatbuffers
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dinfer
from dinfer.ir.dialects.files import read_model
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import Quantization, TensorInfo
from tests.support.models import floats, onnx_file, onnx_model, tflite_file, tflite_graph, tflite_layer
from tests.support.processes import run

PRODUCT = "(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"


def sentence(path):
    with pytest.raises(dinfer.Error) as raised:
        read_model(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def quantized_product(weights=None):
    def int8(name, shape, quantization=None):
        return TensorInfo(name, np.dtype("int8"), shape, quantization or Quantization((0.5,), (0,)))

    layer = tflite_layer("FULLY_CONNECTED", "x w", "y", "FullyConnectedOptions")
    tensors = {"x": int8("x", (1, 8)), "y": int8("y", (1, 4)), "w": int8("w", (4, 8), weights)}
    return tflite_graph("x", "y", [layer], tensors, w=np.ones((4, 8), np.int8))


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    paths = onnx_file(folder, PRODUCT, w=floats(64, 64)), tflite_file(folder, quantized_product())
    return {path.suffix: path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"hello, world\n", "not an ONNX or TFLite model"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "not an ONNX or TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (pickle.dumps({"a": 1}), "not an ONNX or TFLite model"),
        (onnx.numpy_helper.from_array(floats(3)).SerializeToString(), "some other kind of file"),
    ],
)
def test_a_wrong_file_gets_one_sentence(tmp_path, content, expected):
    (tmp_path / "model.onnx").write_bytes(content)
    assert expected in sentence(tmp_path / "model.onnx")


def test_what_is_not_a_file_gets_one_sentence(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a folder" in sentence(tmp_path)
    assert "No such file" in sentence(tmp_path / "absent.onnx")
    assert "not a regular file" in sentence(tmp_path / "pipe")


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.9])
def test_a_truncated_file_gets_one_sentence(tmp_path, contents, suffix, share):
    (tmp_path / "model").write_bytes(contents[suffix][: max(9, int(len(contents[suffix]) * share))])
    assert "truncated" in sentence(tmp_path / "model")


def test_a_file_is_recognised_by_its_content(tmp_path, contents):
    (tmp_path / "a.tflite").write_bytes(contents[".onnx"])
    (tmp_path / "b.onnx").write_bytes(contents[".tflite"])
    assert [read_model(tmp_path / name).dialect for name in ("a.tflite", "b.onnx")] == ["onnx", "tflite"]


@settings(max_examples=300)
@given(
    st.sampled_from([".onnx", ".tflite"]),
    st.lists(st.tuples(st.integers(-400, 400), st.integers(0, 255)), max_size=3),
)
def test_a_damaged_file_is_read_or_refused_but_never_a_traceback(tmp_path_factory, contents, suffix, edits):
    content = bytearray(contents[suffix])
    for position, value in edits:
        content[position] = value
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        outputs = read_model(path).outputs
    except dinfer.Error:
        sentence(path)
    else:
        assert outputs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{ y = Relu(z) }", "reads 'z', which nothing produces"),
        ("{ a = Add(x, y) y = Relu(a) }", "before it is computed"),
        ("{ y = Relu(x) y = Neg(x) }", "already has a value"),
        ("{ z = Relu(x) }", "nothing produces the output 'y'"),
        ("{ y = Add(x) }", "input size 1"),
        ("{ i = Cast<to = 7>(x) y = Add(x, i) }", "inconsistent type"),
    ],
)
def test_an_invalid_onnx_graph_is_refused(tmp_path, text, expected):
    assert expected in sentence(onnx_file(tmp_path, f"(float[2] x) => (float[2] y) {text}"))


def test_a_short_onnx_weight_is_refused(tmp_path):
    model = onnx_model(PRODUCT, w=floats(64, 64))
    model.graph.initializer[0].raw_data = bytes(8000)
    onnx.save(model, tmp_path / "model.onnx")
    assert "has 8000 bytes, but float32 [64, 64] takes 16384" in sentence(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (Quantization((-1.0,), (0,)), "not a positive number"),
        (Quantization((float("nan"),), (0,)), "not a positive number"),
        (Quantization((1.0,), (300,)), "outside the range of int8"),
        (Quantization((1.0,) * 3, (0,) * 3, 0), "3 scales along axis 0"),
        (Quantization((1.0,) * 4, (0,) * 4, 7), "along axis 7"),
        (Quantization((1.0,) * 4, (0,) * 2, 0), "4 scales but 2 zero points"),
    ],
)
def test_bad_tflite_quantization_is_refused(tmp_path, quantization, expected):
    assert expected in sentence(tflite_file(tmp_path, quantized_product(quantization)))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda model, op: setattr(op, "inputs", [0, 99]), "refers to tensor 99"),
        (lambda model, op: setattr(op, "inputs", [-1, 0]), "lacks a required input"),
        (lambda model, op: setattr(op, "opcodeIndex", 5), "refers to operator code 5"),
        (lambda model, op: setattr(model.buffers[1], "data", [1, 2]), "has 2 bytes"),
        (lambda model, op: setattr(model.subgraphs[0].tensors[0], "buffer", 9), "refers to buffer 9"),
    ],
)
def test_bad_tflite_indices_are_refused(tmp_path, contents, damage, expected):
    model = schema.ModelT.InitFromPackedBuf(contents[".tflite"])
    damage(model, model.subgraphs[0].operators[0])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "model.tflite").write_bytes(builder.Output())
    assert expected in sentence(tmp_path / "model.tflite")


def test_a_stride_of_zero_is_refused(tmp_path):
    pool = tflite_layer("MAX_POOL_2D", "x", "y", "Pool2DOptions", stride_w=1, filter_width=1, filter_height=1)
    graph = tflite_graph("x", "y", [pool], {"x": (1, 2, 2, 1), "y": (1, 2, 2, 1)})
    assert "stride_h = 0" in sentence(tflite_file(tmp_path, graph))


def test_the_command_line_prints_the_sentence_alone(tmp_path, contents):
    (tmp_path / "model.onnx").write_bytes(contents[".onnx"][:5000])
    result = run("plan", tmp_path / "model.onnx")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "Traceback" in run("plan", tmp_path / "model.onnx", "--debug").stderr
