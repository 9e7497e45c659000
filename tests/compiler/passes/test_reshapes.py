import pytest

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from tests.compiler.passes.cases import int32, int64, onnx_case, op, ops, ops_after, tflite_case
from tests.support import corpus
from tests.support.engines import litert_interpreter

TARGETS = {"flat": (-1,), "rows": (-1, 4), "pairs": (-1, 2), "cube": (-1, 3, 4), "first": (0,)}


@pytest.mark.parametrize(
    ("shape", "layers", "outputs", "expected"),
    [
        ("N, 3, 4", "a = Reshape(x, flat) b = Flatten(a) y = Reshape(b, rows)", "y", "Reshape"),
        ("2, 3, 4", "a = Reshape(x, rows) y = Unsqueeze(a, first)", "y", "Reshape"),
        ("2, 3, 4", "a = Reshape(x, rows) y = Reshape(a, keep)", "y", "Reshape"),
        ("N, 3, 4", "a = Unsqueeze(x, first) b = Squeeze(a, first) y = Sin(b)", "y", "Sin"),
        ("2, 3, 4", "a = Reshape(x, cube) y = Sin(a)", "y", "Sin"),
        (
            "N, M, 4",
            "a = Reshape(x, flat) s = Shape(x) y = Reshape<allowzero = 1>(a, s)",
            "y",
            "Shape Reshape",
        ),
        # A zero copies a size from the very input that it is given.
        ("N, M, 4", "a = Reshape(x, rows) y = Reshape(a, keep)", "y", "Reshape Reshape"),
        ("N, M, 4", "a = Reshape(x, flat) s = Shape(x) y = Reshape(a, s)", "y", "Reshape Shape Reshape"),
        ("N, M, 4", "a = Unsqueeze(x, first) b = Squeeze(a, first) y = Sin(b)", "y", "Unsqueeze Squeeze Sin"),
        ("2, 3, 4", "a = Reshape(x, rows) y = Reshape(a, pairs)", "y a", "Reshape Reshape"),
        ("N, 3, 4", "a = Reshape(x, rows) y = Flatten(a)", "float[3, 4] y", "Reshape Flatten"),  # stale
    ],
)
def test_onnx(tmp_path, shape, layers, outputs, expected):
    targets = {name: int64(*sizes) for name, sizes in TARGETS.items()}
    path = onnx_case(tmp_path, f"float[{shape}] x", layers, outputs, keep=int64(0, 2, 2), **targets)
    assert ops_after(path, free_sizes=(1, 3)) == expected


def test_onnx_with_axes_as_attributes(tmp_path):
    layers = "a = Squeeze<axes = [0]>(x) y = Unsqueeze<axes = [1]>(a)"
    assert ops_after(onnx_case(tmp_path, "float[1, 3, 4] x", layers, opset=9)) == "Reshape"


@pytest.mark.parametrize(
    ("shape", "layers", "outputs", "expected"),
    [
        ((None, 3, 4), "a = RESHAPE x flat; b = EXPAND_DIMS a first; y = RESHAPE b rows", "y", "RESHAPE"),
        ((None, 3, 4), "a = RESHAPE x rows; y = EXPAND_DIMS a first", "y", "RESHAPE"),
        ((None, 3, 4), "a = RESHAPE x flat; b = RESHAPE a cube; y = SIN b", "y", "SIN"),
        ((None, None, 4), "a = EXPAND_DIMS x first; y = EXPAND_DIMS a first", "y", "EXPAND_DIMS EXPAND_DIMS"),
        ((2, 3, 4), "a = RESHAPE x rows; y = RESHAPE a pairs", "y a", "RESHAPE RESHAPE"),
    ],
)
def test_tflite(tmp_path, shape, layers, outputs, expected):
    targets = {name: int32(*sizes) for name, sizes in TARGETS.items()}
    path = tflite_case(tmp_path, {"x": shape}, ops(layers), outputs, **targets)
    assert ops_after(path, free_sizes=(1, 3)) == expected


def test_a_squeeze_of_every_axis_depends_on_the_request(tmp_path):
    layers = [op("a = EXPAND_DIMS x first"), op("y = SQUEEZE a", "SqueezeOptions")]
    path = tflite_case(tmp_path, {"x": (None, 4)}, layers, first=int32(0))
    assert ops_after(path, free_sizes=(1, 3)) == "EXPAND_DIMS SQUEEZE"


def test_equal_placeholders_do_not_make_a_reshape_an_identity(tmp_path):
    layers, declared = ops("a = SIN x; b = RESHAPE a pairs; y = COS b"), dict.fromkeys("aby", (1, 1))
    path = tflite_case(tmp_path, {"x": (3, 4)}, layers, declared=declared, pairs=int32(-1, 2))
    assert ops_after(path) == "SIN RESHAPE COS"


@pytest.mark.parametrize("name", corpus.names(".tflite"))
def test_derived_shapes_are_those_that_litert_finds(name):
    graph = read_model(corpus.path(name))
    known = get_dialect("tflite").patterns.layout.known_shapes(graph)
    assert set(graph.inputs) <= set(known)
    for detail in litert_interpreter(corpus.path(name)).get_tensor_details():
        if detail["name"] in known and detail["name"] in graph.producers:
            pairs = zip(known[detail["name"]], detail["shape"], strict=True)
            assert all(size in (None, found) for size, found in pairs), detail["name"]
