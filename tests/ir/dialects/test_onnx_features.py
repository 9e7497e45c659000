import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dinfer
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, onnx_model, ops_of

PRODUCT = "(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"


def assert_runs_as_in_onnxruntime(path, inputs):
    """Whole, cut as finely as it can be, on the reference kernels, and written out again."""
    expected = own_engine(path, inputs)
    for settings in ({}, {"stages": 20}, {"backends": ["reference"], "stages": 20}):
        with dinfer.load(path, **settings) as model:
            assert_close(model.run(inputs), expected)
    get_dialect("onnx").write(read_model(path), path.with_name("again.onnx"))
    assert_close(own_engine(path.with_name("again.onnx"), inputs), expected)


def test_what_nested_bodies_capture_crosses_boundaries(tmp_path):
    path = onnx_file(
        tmp_path,
        """(float[1, 64] x, bool flag) => (float[1, 64] y) {
            a = Relu(x)
            same = Identity(a)
            b = Neg(x)
            y = Loop<body = body (int64 i, bool go, float[1, 64] sum) => (bool again, float[1, 64] next) {
                again = Identity(go)
                step = If<then_branch = yes () => (float[1, 64] t) { t = MatMul(same, w) },
                          else_branch = no () => (float[1, 64] e) { e = Mul(b, b) }>(flag)
                next = Add(sum, step)
            }>(three, true, x)
        }""",
        w=floats(64, 64),
        three=np.int64(3),
        true=np.True_,
    )
    assert set(read_model(path).layers[-1].captures) == {"same", "w", "b", "flag"}
    for flag in (True, False):
        assert_runs_as_in_onnxruntime(path, {"x": floats(1, 64), "flag": np.array(flag)})


def test_functions_are_opened_up_with_their_default_attributes(tmp_path):
    path = onnx_file(
        tmp_path,
        """(float[4] x) => (float[4] y) { a = local.Block(x) y = local.Block<slope = 0.9>(a) }
        <domain: "local", opset_import: ["" : 21]>
        Block<slope: float = 0.5>(p) => (q) { n = Neg(p) q = LeakyRelu<alpha: float = @slope>(n) }""",
    )
    assert ops_of(read_model(path).layers) == ["Neg", "LeakyRelu"] * 2
    assert_runs_as_in_onnxruntime(path, {"x": np.float32([-2, -1, 1, 2])})


def test_a_function_with_an_opset_of_its_own_stays_whole(tmp_path):
    path = onnx_file(
        tmp_path,
        """(float[4] x) => (float[4] y) { a = local.Block(x) y = Abs(a) }
        <domain: "local", opset_import: ["" : 18]> Block(p) => (q) { n = Neg(p) q = Exp(n) }""",
    )
    assert_runs_as_in_onnxruntime(path, {"x": floats(4)})


def test_a_sparse_initializer(tmp_path):
    model = onnx_model("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, indices = (
        numpy_helper.from_array(np.float32([5, 7]), "w"),
        numpy_helper.from_array(np.int64([1, 5])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    onnx.save(model, tmp_path / "model.onnx")
    assert_runs_as_in_onnxruntime(tmp_path / "model.onnx", {"x": floats(2, 3)})


def test_stale_shapes_unsorted_nodes_and_initializers_listed_as_inputs(tmp_path):
    model = onnx_model(
        "(float[n, 64] x, float[64, 64] w) => (float[1, 64] y, float[1, 64] a)"
        "{ y = Neg(b) b = Abs(a) a = MatMul(x, w) }",
        w=floats(64, 64),
    )
    model.graph.value_info.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, [1, 64]))
    onnx.save(model, tmp_path / "model.onnx")
    with dinfer.load(tmp_path / "model.onnx", stages=3) as loaded:
        assert [(info.name, info.shape) for info in loaded.inputs + loaded.outputs] == [
            (n, ("n", 64)) for n in "xya"
        ]
        product = floats(5, 64) @ floats(64, 64)
        assert_close(loaded.run({"x": floats(5, 64)}), [-abs(product), product])


def test_types_after_an_engines_own_operator_are_asked_of_the_engine(tmp_path):
    text = "(float[4] x) => (float[4] y) { a = com.microsoft.QuickGelu(x) b = Neg(a) y = Abs(b) }"
    path = onnx_file(tmp_path, text)
    with dinfer.load(path, stages=3) as model:
        assert len(model.plan.stages) == 3
        assert_close(model.run({"x": floats(4)}), own_engine(path, {"x": floats(4)}))


def external_model(folder, location):
    model = onnx_model(PRODUCT, w=floats(64, 64))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=16)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


DATA = bytes(16) + floats(64, 64).tobytes()


def test_external_data_in_the_models_folder(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "w.bin").write_bytes(DATA)
    assert_runs_as_in_onnxruntime(external_model(tmp_path, "weights/w.bin"), {"x": floats(1, 64)})


def test_external_data_laid_out_as_in_the_hubs_cache(tmp_path):
    blob = external_model(tmp_path / "blobs", "w.bin")
    blob.with_name("hash").write_bytes(DATA)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "w.bin").symlink_to(blob.with_name("hash"))
    with dinfer.load(tmp_path / "snapshot" / "model.onnx") as model:
        assert_close(model.run({"x": floats(1, 64)}), [floats(1, 64) @ floats(64, 64)])


@pytest.mark.parametrize(
    "location", ["../private.bin", "a/../../private.bin", "{root}/private.bin", "link.bin"]
)
def test_external_data_outside_the_models_folder_is_refused(tmp_path, location):
    (tmp_path / "private.bin").write_bytes(DATA)
    path = external_model(tmp_path / "model", location.format(root=tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "private.bin")
    with pytest.raises(dinfer.Error, match="outside the model's folder"):
        dinfer.load(path)


@pytest.mark.parametrize("place", ["attribute", "body", "function"])
def test_external_data_is_checked_wherever_a_tensor_can_be(tmp_path, place):
    (tmp_path / "private.bin").write_bytes(DATA)
    constant = "c = Constant<value = float[1] {1}>()"
    model = onnx_model(
        {
            "attribute": "(int64[1] n) => (float[n] y) { y = ConstantOfShape<value = float[1] {1}>(n) }",
            "body": f"(bool f) => (float[1] y) {{ y = If<then_branch = a () => (float[1] c) {{ {constant} }},"
            f" else_branch = b () => (float[1] c) {{ {constant} }}>(f) }}",
            "function": '() => (float[1] y) { y = local.F() } <domain: "local", opset_import: ["" : 20]> '
            f"F() => (c) {{ {constant} }}",
        }[place]
    )
    node = model.functions[0].node[0] if place == "function" else model.graph.node[0]
    tensor = (node.attribute[0].g.node[0] if place == "body" else node).attribute[0].t
    tensor.ClearField("float_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="../private.bin")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(dinfer.Error, match="outside the model's folder"):
        dinfer.load(tmp_path / "model" / "model.onnx")


def test_missing_or_short_external_data_is_named(tmp_path):
    path = external_model(tmp_path, "w.bin")
    with pytest.raises(dinfer.Error, match=r"'w\.bin', is missing"):
        dinfer.load(path)
    (tmp_path / "w.bin").write_bytes(DATA[:-1])
    with pytest.raises(dinfer.Error, match=r"needs bytes 16 to 16400 of 'w\.bin', which has 16399"):
        dinfer.load(path)


def test_a_long_list_of_sizes_stays_readable_to_shape_inference(tmp_path):
    parts = ", ".join(f"p{n}" for n in range(600))
    text = f"(float[600] x) => (float[1] p0, float[1] p599) {{ {parts} = Split(x, sizes) }}"
    assert_runs_as_in_onnxruntime(onnx_file(tmp_path, text, sizes=np.ones(600, np.int64)), {"x": floats(600)})


def test_a_link_to_a_model_finds_its_external_data(tmp_path):
    (tmp_path / "latest.onnx").symlink_to(external_model(tmp_path / "v3", "w.bin"))
    (tmp_path / "v3" / "w.bin").write_bytes(DATA)
    with dinfer.load(tmp_path / "latest.onnx") as model:
        assert_close(model.run({"x": floats(1, 64)}), [floats(1, 64) @ floats(64, 64)])
