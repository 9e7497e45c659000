"""Control flow, functions, values that are not tensors, and errors."""

import numpy as np
import pytest

from dinfer.errors import InputError
from dinfer.ir.dialects.files import read_model
from tests.support.engines import assert_close
from tests.workers.backends.reference.onnx.models import parse


def test_the_types_after_contrib_operators_are_inferred(backend, save):
    text = """g (uint8[2] x, float s) => (float[2] y) {
        a = com.microsoft.QLinearAdd(x, s, , x, s, , s)
        b = com.microsoft.QLinearAdd(a, s, , a, s, , s)
        y = DequantizeLinear(b, s)
    }"""
    assert backend.infer_dtypes(read_model(save(parse(text)))) == {"a": np.uint8, "b": np.uint8}


@pytest.mark.parametrize("condition", [False, True])
def test_bodies_capture_tensors_and_use_the_corrected_kernels(check, floats, condition):
    text = """g (bool c, float[2,3] x) => (float[2,3] y) <float[3] w = {1, 2, 3}> {
        y = If(c) <
            then_branch = a () => (float[2,3] r) { r = BatchNormalization(x, w, w, w, w) },
            else_branch = b () => (float[2,3] s) { v = Neg(w) s = Add(x, v) }>
    }"""
    check(parse(text, 13), c=np.array(condition), x=floats(2, 3))


def test_a_branch_that_would_fail_harms_nothing_until_it_is_taken(backend, save):
    text = """g (bool c, float[1] x) => (float[1] y) <float[1] w = {1}, int64[1] i = {5}> {
        y = If(c) <
            then_branch = a () => (float[1] r) { r = Gather(w, i) },
            else_branch = b () => (float[1] s) { s = Neg(x) }>
    }"""
    workload, x = backend.compile(read_model(save(parse(text)))), np.ones(1, np.float32)
    assert workload.run({"c": np.array(False), "x": x})["y"] == -1
    with pytest.raises(InputError, match=r"\(If\).*\(Gather\).*out of bounds"):
        workload.run({"c": np.array(True), "x": x})


@pytest.mark.parametrize("condition", ["c", ""])
@pytest.mark.parametrize("count", [0, 2, 9])
def test_loop(check, floats, condition, count):
    text = """g (int64 n, bool c, float[2,3] x) => (float[2,3] y, float[?,2,3] all, int64[?] steps)
    <int64 last = {4}> {
        y, all, steps = Loop(n, CONDITION, x) <
            body = b (int64 i, bool go, float[2,3] v)
                  => (bool more, float[2,3] next, float[2,3] seen, int64 step) {
                more = Less(i, last)
                next = Add(v, x)
                seen = Neg(v)
                step = Identity(i)
            }>
    }"""
    check(parse(text.replace("CONDITION", condition)), n=np.array(count), c=np.array(True), x=floats(2, 3))


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 0), (-1, 1)])
def test_scan(check, floats, axis, backwards):
    text = f"""g (float[3] start, float[3,3] x) => (float[3] y, float[3,3] all) {{
        y, all = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{backwards}],
            scan_output_axes = [{-axis}], scan_output_directions = [{1 - backwards}],
            body = b (float[3] sum, float[3] item) => (float[3] next, float[3] seen) {{
                next = Add(sum, item)
                seen = Mul(next, start)
            }}>
    }}"""
    check(parse(text), start=floats(3), x=floats(3, 3))


def test_a_function_that_cannot_be_inlined_uses_the_corrected_kernels(backend, save, floats):
    text = """g (float[2,3] x, float[3] w) => (float[2,3] y) { y = local.Outer<e = 0.5>(x, w) }
        <domain: "local", opset_import: ["": 13]>
        Inner <e> (x, w) => (y) { y = BatchNormalization<epsilon: float = @e>(x, w, w, w, w) }
        <domain: "local", opset_import: ["": 13, "local": 1]>
        Outer <e> (x, w) => (y) { n = local.Inner<e: float = @e>(x, w) y = Neg(n) }"""
    graph, x, w = read_model(save(parse(text))), floats(2, 3), abs(floats(3))
    assert [layer.op_type for layer in graph.layers] == ["local:Outer"]
    assert_close(backend.compile(graph).run({"x": x, "w": w}), [-((x - w) * w / np.sqrt(w + 0.5) + w)])


def test_strings_are_bytes_outside_and_text_inside(backend, save):
    text = 'g (string[2] x) => (string[2] y) <string[1] end = {"é"}> { y = StringConcat(x, end) }'
    results = backend.compile(read_model(save(parse(text, 20)))).run({"x": np.array([b"caf", b""], object)})
    assert (results["y"].dtype, results["y"].tolist()) == (object, ["café".encode(), "é".encode()])


def test_sequences_and_optionals_are_python_objects(backend, save, floats):
    text = """g (seq(float[2]) s, float[2] x) => (seq(float[2]) t, float[2] y, optional(float[2]) none) {
        t = SequenceInsert(s, x)
        some = Optional(x)
        y = OptionalGetElement(some)
        none = Optional<type: type_proto = float[2]>()
    }"""
    given, x = [floats(2)], floats(2)
    results = backend.compile(read_model(save(parse(text)))).run({"s": given, "x": x})
    assert_close([*results["t"], results["y"]], [*given, x, x])
    assert not np.shares_memory(results["t"][0], given[0])
    assert results["none"] is None


def test_a_random_layer_with_no_inputs_is_drawn_anew_at_each_run(backend, save):
    workload = backend.compile(
        read_model(save(parse("g () => (float[9] y) { y = RandomNormal<shape = [9]>() }")))
    )
    assert not np.array_equal(workload.run({})["y"], workload.run({})["y"])


@pytest.mark.filterwarnings("error")
def test_numpy_warnings_do_not_leak(check_op):
    check_op("Log", [np.array([-1, 0, 2], np.float32)])


@pytest.mark.parametrize("lengths", ["", "n"])
@pytest.mark.parametrize("backwards", [0, 1])
def test_scan_with_a_batch_axis(check, floats, lengths, backwards):
    text = f"""g (int64[2] n, float[2,3] start, float[2,4,3] x) => (float[2,3] y, float[2,4,3] all) {{
        y, all = Scan("{lengths}", start, x) <num_scan_inputs = 1, directions = [{backwards}],
            body = b (float[3] sum, float[3] item) => (float[3] next, float[3] seen) {{
                next = Add(sum, item)
                seen = Neg(next)
            }}>
    }}"""
    check(parse(text, 8), n=np.array([4, 4 if backwards else 2]), start=floats(2, 3), x=floats(2, 4, 3))


def test_shapes_that_do_not_broadcast_are_an_input_error(backend, save, floats):
    workload = backend.compile(
        read_model(save(parse("g (float[A] a, float[B] b) => (float[?] y) { y = Add(a, b) }")))
    )
    with pytest.raises(InputError, match=r"'y' \(Add\).*\[2\], \[3\]"):
        workload.run({"a": floats(2), "b": floats(3)})


@pytest.mark.parametrize(
    ("opset", "statement", "reason"),
    [
        (17, "y = local.Mine(x)", "no kernel for local:Mine"),
        (13, 'y = Resize<mode = "area">(x, , x)', "mode 'area' is not implemented"),
        (17, "y = LayerNormalization<stash_type = 11>(x, x)", "stash_type 11"),
        (16, 'y = GridSample<mode = "linear">(x, x)', "mode 'linear'"),
        (6, "y = Dropout(x)", "training mode"),
        (17, 'y = RNN<activations = ["Swish"]>(x, x, x)', "activation 'swish'"),
        (17, "y = com.microsoft.QLinearSigmoid(x, x, , x)", "float32, not all int8 or all uint8"),
        (17, "y = com.microsoft.QLinearMul(x, x, , x, , , x)", "operand 4 is missing"),
        (9, "y, a, b, d, e = BatchNormalization(x, x, x, x, x)", "training mode"),
        (
            17,
            """y = If(c) <then_branch = a () => (float[?] r) { r = Neg(x) },
                          else_branch = b () => (float[?] s) { s = local.Mine(x) }>""",
            "in its else_branch, layer 's' (local:Mine): there is no kernel",
        ),
    ],
)
def test_refusals(backend, save, opset, statement, reason):
    graph = read_model(save(parse(f"g (float[?] x, bool c) => (float[?] y) {{ {statement} }}", opset)))
    assert reason in backend.support(graph)["y"]


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        ("Normalizer", {"norm": "MAX"}, "norm 'MAX'"),
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "without intercepts"),
        (
            "LinearClassifier",
            {"coefficients": [1.0, 2.0], "intercepts": [0.0], "classlabels_ints": [0, 1], "outputs": 2},
            "one score for two classes",
        ),
    ],
)
def test_classical_models_that_onnx_reference_gets_wrong(refusal, floats, op, options, reason):
    assert reason in refusal(f"ai.onnx.ml:{op}", [floats(3, 2)], **options)
