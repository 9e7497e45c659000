"""Files that break ONNX's rules, as converters and graph editors write them, and that onnxruntime runs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, parser

import dinfer
from tests.support.engines import assert_close, own_engine

X = {"x": np.float32([-1.5, 2])}
FUNCTION = '{ a = local.F(x) y = Neg(a) } <domain: "local", opset_import: [%s]> F(p) => (q) { q = %s(p) }'
BRANCHES = """{ c = Constant<value = bool {1}>()
    y = If<then_branch = t () => (float[2] p) { p = com.microsoft.Gelu(x) },
           else_branch = e () => (float[2] q) { q = Neg(x) }>(c) }"""


def model_of(nodes="{ inner = Abs(x) y = Neg(inner) }", imports='"" : 18'):
    head = f"<ir_version: 9, opset_import: [{imports}]> g (float[2] x) => (float[2] y)"
    return parser.parse_model(f"{head} {nodes}")


def check(folder, content):
    path = folder / "model.onnx"
    path.write_bytes(content)
    for stages in (1, 2):
        with dinfer.load(path, stages=stages) as model:
            assert_close(model.run(X), own_engine(path, X))


@pytest.mark.parametrize(
    ("nodes", "imports"),
    [
        ("{ a = com.microsoft.Gelu(x) y = Neg(a) }", '"" : 18'),
        ("{ a = ai.onnx.ml.Binarizer(x) y = Neg(a) }", '"ai.onnx.ml" : 1'),
        ("{ y = ai.onnx.ml.LabelEncoder<keys_floats = [2.0], values_floats = [3.0]>(x) }", '"" : 18'),
        (BRANCHES, '"" : 18'),
        (FUNCTION % ('"com.microsoft" : 1', "com.microsoft.Gelu"), '"" : 18, "local" : 1'),
        (FUNCTION % ('"ai.onnx.ml" : 1', "ai.onnx.ml.Binarizer"), '"ai.onnx" : 18, "local" : 1'),
        ("{ a = Unsqueeze<axes = [0]>(x) y = ai.onnx.Squeeze(a) }", '"" : 18, "ai.onnx" : 11'),
        ("{ c = Constant<value = float {2}, dtype = 1>() y = Mul(x, c) }", '"" : 18'),
    ],
)
def test_missing_or_repeated_imports_and_stray_attributes(tmp_path, nodes, imports):
    check(tmp_path, model_of(nodes, imports).SerializeToString())


def test_what_an_editor_left_behind_is_ignored(tmp_path):
    model = model_of()
    model.graph.node.add(op_type="Relu")
    model.graph.initializer.add(name="emptied", data_type=TensorProto.FLOAT, dims=[4])
    moved = model.graph.initializer.add(name="moved", data_type=TensorProto.FLOAT, dims=[4])
    moved.data_location = TensorProto.EXTERNAL
    moved.external_data.add(key="location", value="gone.bin")
    check(tmp_path, model.SerializeToString())


def test_names_that_are_not_utf8(tmp_path):
    model = model_of()
    model.graph.name = model.graph.node[0].name = "inner"
    check(tmp_path, model.SerializeToString().replace(b"inner", "卷积1".encode("gbk")))


def test_a_domain_that_no_backend_knows_is_refused_by_its_layer(tmp_path):
    onnx.save(model_of("{ y = other.Op(x) }"), tmp_path / "model.onnx")
    with pytest.raises(dinfer.Error, match="other:Op"):
        dinfer.load(tmp_path / "model.onnx")
