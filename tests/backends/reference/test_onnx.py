"""ONNX layers against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

from dinfer.dialects.files import read_model
from dinfer.errors import InputError
from tests.support.engines import assert_close, own_engine


@pytest.fixture
def save(tmp_path):
    """Each model gets a file of its own, since an earlier one may still be mapped."""
    paths = (tmp_path / f"{number}.onnx" for number in itertools.count())

    def save(model):
        onnx.save(model, path := next(paths))
        return path

    return save


@pytest.fixture
def check(backend, save):
    def check(model, **inputs):
        path = save(model)
        graph = read_model(path)
        assert backend.support(graph) == {}
        assert_close(backend.compile(graph).run(inputs), own_engine(path, inputs), share_of_peak=1e-5)

    return check


def parse(text, opset=17):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]> {text}'
    )


def single(op, operands, opset=17, result=None, **attributes):
    """A model of one node, and its input. The operands after the first are constants, or None if left out."""
    domain, _, op_type = op.rpartition(":")
    names = [f"in{place}" if value is not None else "" for place, value in enumerate(operands)]
    types = [
        helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (operands[0].dtype, result or operands[0].dtype)
    ]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["out"], "layer", domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("in0", types[0], operands[0].shape)],
        [helper.make_tensor_value_info("out", types[1], None)],
        [
            onnx.numpy_helper.from_array(np.asarray(v), n)
            for n, v in zip(names[1:], operands[1:], strict=True)
            if n
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=imports)


@pytest.fixture
def floats(rng):
    return lambda *shape: np.asarray(rng.normal(0, 1, shape), np.float32)


@pytest.mark.parametrize("opset", [7, 9, 13, 15])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 4, 5)])
def test_batch_normalization(check, floats, opset, shape):
    operands = [floats(*shape), floats(3), floats(3), floats(3), abs(floats(3))]
    check(single("BatchNormalization", operands, opset, epsilon=0.01), in0=operands[0])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_spans_the_axes_that_its_opset_says(check, floats, op, opset):
    data = floats(2, 3, 4)
    for attributes in [{}, {"axis": 0}, {"axis": -2}, {"axis": 2}]:
        check(single(op, [data], opset, **attributes), in0=data)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_dequantize_linear(check, floats, rng, dtype):
    data = rng.integers(-128, 128, (2, 3, 4)).astype(dtype)
    zeros = np.array([0, 0, 0] if dtype == np.int32 else [1, 100, 127], dtype)
    for opset, parameters, attributes in [
        (10, [floats()], {}),
        (10, [floats(), zeros[1]], {}),
        (13, [floats(3), zeros], {}),
        (13, [floats(4)], {"axis": -1}),
        (19, [floats(3), zeros], {}),
    ]:
        check(single("DequantizeLinear", [data, *parameters], opset, np.float32, **attributes), in0=data)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("scales", [(0.25, 0.125, 0.5), (0.031, 0.047, 0.059), (0.03, 0.05, 0.06)])
def test_qlinear_add(check, rng, dtype, scales):
    left, right = np.indices((256, 256)).astype(dtype)
    left_scale, right_scale, scale = map(np.float32, scales)
    for zeros in rng.integers(0, 127, (4, 3)).astype(dtype):
        operands = [left, left_scale, zeros[0], right, right_scale, zeros[1], scale, zeros[2]]
        check(single("com.microsoft:QLinearAdd", operands), in0=left)


def test_qlinear_add_broadcasts_and_needs_no_zero_points(backend, save):
    left, half = np.array([[10], [250]], np.uint8), np.float32(0.5)
    model = single(
        "com.microsoft:QLinearAdd", [left, half, None, np.array([1, 9], np.uint8), half, None, half]
    )
    results = backend.compile(read_model(save(model))).run({"in0": left})
    assert_close(results, [np.array([[11, 19], [251, 255]], np.uint8)])


def test_the_types_after_contrib_operators_are_inferred(backend, save):
    text = """g (uint8[2] x, float s) => (float[2] y) {
        a = com.microsoft.QLinearAdd(x, s, , x, s, , s)
        b = com.microsoft.QLinearAdd(a, s, , a, s, , s)
        y = DequantizeLinear(b, s)
    }"""
    assert backend.infer_dtypes(read_model(save(parse(text)))) == {"a": np.uint8, "b": np.uint8}


def random_window(rng, size):
    rank, auto_pad = len(size), rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    attributes = {"auto_pad": str(auto_pad), "strides": rng.integers(1, 3, rank).tolist()}
    if auto_pad == "NOTSET":
        attributes |= {
            "pads": rng.integers(0, size * 2).tolist(),
            "dilations": rng.integers(1, 3, rank).tolist(),
        }
    return attributes


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv(check, floats, rng, rank):
    for (groups, depth, count), has_bias in itertools.product(
        [(1, 3, 4), (3, 2, 6), (4, 1, 4), (2, 1, 6)] * 2, [0, 1]
    ):
        size = rng.integers(1, 4, rank).tolist()
        operands = [
            floats(2, groups * depth, *rng.integers(5, 9, rank)),
            floats(count, depth, *size),
            floats(count),
        ]
        check(
            single("Conv", operands[: 2 + has_bias], group=groups, **random_window(rng, size)),
            in0=operands[0],
        )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_max_pool(check, floats, rng, rank, dtype):
    for _ in range(12):
        data, size = (
            (floats(2, 3, *rng.integers(5, 9, rank)) * 30).astype(dtype),
            rng.integers(2, 4, rank).tolist(),
        )
        check(single("MaxPool", [data], kernel_shape=size, **random_window(rng, size)), in0=data)


def test_max_pool_rounding_its_size_up(check, floats):
    data = floats(1, 2, 6, 6)
    check(single("MaxPool", [data], kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1), in0=data)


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
def test_numpy_warnings_do_not_leak(check):
    data = np.array([-1, 0, 2], np.float32)
    check(single("Log", [data]), in0=data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 4, 3)])
def test_reduce_mean(check, floats, shape):
    data = floats(*shape)
    check(single("ReduceMean", [data], 13), in0=data)
    check(single("ReduceMean", [data], 13, axes=[1], keepdims=0), in0=data)
    check(single("ReduceMean", [data, np.array([0, -1])], 18), in0=data)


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
        (10, "y = Resize(x, x)", "Resize below opset 11"),
        (6, "y = Add<broadcast = 1, axis = 0>(x, x)", "broadcasting along an axis"),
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
