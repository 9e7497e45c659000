"""The openvino backend, judged by each format's own engine."""

import contextlib
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.backend import BackendError, InputError, LayersFailed
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import BOUNDARY_INPUTS, Quantization, TensorInfo
from dinfer_workers.backends.openvino import OpenVinoBackend, engine, shape_cache
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, invoke, litert_interpreter, own_engine
from tests.support.models import (
    floats,
    minilm,
    minilm_inputs,
    onnx_file,
    tflite_file,
    tflite_graph,
    tflite_layer,
)
from tests.support.processes import loopback_only, run, wait_until
from tests.support.single_op import SingleOp, constant, random, result

PRODUCT = "(float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }"
CUBE = "float[2, 2, 2]"


@pytest.fixture
def backend():
    return OpenVinoBackend()


@pytest.fixture
def compilations(monkeypatch):
    """What OpenVINO has compiled so far."""
    made, compile_model = [], engine.compile_model

    def recording(model, threads):
        made.append(compile_model(model, threads))
        return made[-1]

    monkeypatch.setattr(engine, "compile_model", recording)
    return made


@pytest.mark.parametrize(
    "name",
    [
        "dtln_1.onnx",
        "tract_bidi_lstm.onnx",
        "mlperf_resnet8_f32.tflite",
        "mediapipe_blazeface_fp16.tflite",
    ],
)
def test_a_published_model_runs_whole_and_in_float32(name):
    with dinfer.load(corpus.path(name), backends=["openvino"], threads=1) as model:
        inputs = corpus.random_inputs(name, model.inputs)
        assert_close(model.run(inputs), own_engine(corpus.path(name), inputs))


def test_a_transformer_whose_ranks_are_not_inferred_runs_in_two_stages():
    with dinfer.load(path := minilm(), backends=["openvino"], stages=2, threads=1) as model:
        for shape in ((1, 8), (2, 5), (3, 7)):
            assert_close(model.run(minilm_inputs(*shape)), own_engine(path, minilm_inputs(*shape)))


def test_each_sequence_has_its_own_state():
    name = "microwakeword_okay_nabu_int8.tflite"
    interpreters = {sequence: litert_interpreter(corpus.path(name)) for sequence in "ab"}
    with dinfer.load(corpus.path(name), backends=["openvino"], threads=1) as model:
        for seed, sequence in enumerate("aaba"):
            inputs = corpus.random_inputs(name, model.inputs, seed)
            assert_close(
                model.run(inputs, sequence=sequence), invoke(interpreters[sequence], inputs.values())
            )


def test_it_makes_no_connection_and_writes_nothing_at_home(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    model, log = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "calls"
    (home := tmp_path / "home").mkdir()
    script = (
        "import sys, numpy, dinfer\n"
        "print(dinfer.load(sys.argv[1], backends=['openvino']).run({'x': numpy.ones(2, 'f')})['y'])\n"
        "assert 'openvino_telemetry' not in sys.modules"
    )
    command, *prefix = loopback_only()
    tracing = ["strace", "--seccomp-bpf", "-f", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", log]
    # OpenVINO is quiet anyway where it takes itself to be in CI, which it tells from the environment.
    clean = ["env", "-i", f"HOME={home}"]
    done = run(*prefix, *tracing, *clean, sys.executable, "-c", script, model, command=command)
    assert (done.returncode, done.stdout) == (0, "[-1. -1.]\n"), done.stderr
    assert [line for line in log.read_text().splitlines() if "AF_INET" in line] == []
    assert list(home.iterdir()) == []


def test_a_long_model_costs_one_compilation_for_each_kind_of_layer(backend, compilations, tmp_path):
    chain = " ".join(f"t{i + 1} = {('Relu', 'Neg')[i % 2]}(t{i})" for i in range(500))
    graph = read_model(onnx_file(tmp_path, f"(float[4] t0) => (float[4] t500) {{ {chain} }}"))
    assert backend.support(graph) == {}
    assert len(compilations) == 2


def test_threads_are_as_given_and_none_is_pinned(backend, compilations, tmp_path):
    graph = read_model(onnx_file(tmp_path, PRODUCT, w=floats(512, 512)))
    backend.compile(graph)
    settings = ("INFERENCE_NUM_THREADS", "NUM_STREAMS", "ENABLE_CPU_PINNING")
    assert [str(compilations[0].get_property(key)) for key in settings] == ["1", "1", "False"]


def test_a_batch_of_one_is_compiled_ahead_and_all_other_sizes_once(backend, compilations, tmp_path):
    weights = floats(512, 512)
    path = onnx_file(tmp_path, PRODUCT, w=weights)
    workload = backend.compile(read_model(path))
    requests = [floats(batch, 512, seed=seed) for seed, batch in enumerate((1, 3, 1, 5, 3))]
    results = [workload.run({"x": x})["y"] for x in requests]
    assert_close(results, [x @ weights for x in requests])  # so no run overwrote an earlier result
    assert [compiled.input(0).get_partial_shape().is_static for compiled in compilations] == [True, False]


def test_a_few_sizes_that_keep_coming_are_compiled_for(backend, compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(shape_cache, "MOST_ENTRIES", 2)
    weights = floats(512, 512)
    workload = backend.compile(read_model(onnx_file(tmp_path, PRODUCT, w=weights)))
    used, run_as_usual = [], engine.Executable.run
    monkeypatch.setattr(engine.Executable, "run", lambda self, x: used.append(self) or run_as_usual(self, x))

    def executables_used():
        used.clear()
        for x in (floats(batch, 512) for batch in (2, 3, 4, 5)):
            assert_close(workload.run({"x": x}), [x @ weights])
        return len(set(used))

    assert [executables_used() for _ in range(shape_cache.RUNS_BEFORE_COMPILING)][-1] == 1
    wait_until(lambda: executables_used() == 3)
    assert [str(each.input(0).get_partial_shape()[0]) for each in compilations] == ["1", "?", "2", "3"]


def test_the_file_of_a_small_model_may_change_once_it_is_compiled(backend, tmp_path):
    table = floats(1024, 512)
    path = onnx_file(tmp_path, "(int32[2] x) => (float[2, 512] y) { y = Gather(w, x) }", w=table)
    workload = backend.compile(read_model(path))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(workload.run({"x": np.array([7, 900], np.int32)}), [table[[7, 900]]])


def test_a_boundary_may_have_another_size_than_the_file_expects(backend, tmp_path):
    graph = read_model(onnx_file(tmp_path, "(float[2, 3] x) => (float[a, b] y) { y = Neg(x) }"))
    workload = backend.compile(replace(graph, details={**graph.details, BOUNDARY_INPUTS: ("x",)}))
    for shape in ((2, 3), (2, 5), (4, 5), (2, 3)):
        assert_close(workload.run({"x": floats(*shape)}), [-floats(*shape)])


def test_shapes_that_do_not_go_together_are_the_requests_fault(backend, tmp_path):
    text = "(float[1, n] x, float[1, m] z) => (float[1, n] y) { y = Add(x, z) }"
    workload = backend.compile(read_model(onnx_file(tmp_path, text)))
    with pytest.raises(InputError) as caught:
        workload.run({"x": floats(1, 3), "z": floats(1, 4)})
    assert ".cpp" not in str(caught.value)
    assert_close(workload.run({"x": floats(1, 4), "z": floats(1, 4)}), [2 * floats(1, 4)])


def test_an_int64_is_never_cut_to_32_bits(backend, tmp_path):
    path = onnx_file(tmp_path, "(int64[2] x) => (int64[2] y) { y = Neg(x) }")
    with pytest.raises(BackendError, match="'x' has a larger value"):
        backend.compile(read_model(path)).run({"x": np.array([1, 2**40])})
    with dinfer.load(path, backends=["openvino", "reference"]) as model:
        assert model.run({"x": np.array([1, 2**40])})["y"].tolist() == [-1, -(2**40)]


def test_a_quantized_convolution_after_a_concat_is_exact(backend, tmp_path):
    text = """(float[1, 8, 6, 6] a, float[1, 8, 6, 6] b) => (float[1, 8, 6, 6] y) {
        joined = Concat<axis = 1>(a, b)
        q = QuantizeLinear(joined, scale, zero)
        x = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(stored, scale, zero)
        y = Conv(x, w)
    }"""
    stored = np.random.default_rng(0).integers(-60, 60, (8, 16, 1, 1), np.int8)
    path = onnx_file(tmp_path, text, scale=np.float32(1 / 32), zero=np.int8(0), stored=stored)
    inputs = {"a": floats(1, 8, 6, 6), "b": floats(1, 8, 6, 6, seed=1)}
    assert_close(backend.compile(read_model(path)).run(inputs), own_engine(path, inputs))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "strings"),
        ("(double[2] x) => (double[2] y) { y = Neg(x) }", "float64"),
        ("(int32[64] x) => (int32[64] y) { y = Div(x, x) }", "float32"),
        ("(float[3] x, int64[2] p) => (float[n] y) { y = Pad(x, p) }", "'p' is constant"),
        ("(float[3] x, int64[1] r) => (float[n] y) { y = Tile(x, r) }", "'r' is constant"),
        ("(float[3] x) => (uint8[3] y) { y = Cast<to = 2>(x) }", "wrap around"),
        ("(uint8[3] x) => (uint8[3] y) { y = Sub(x, x) }", "wrap around"),
        ("(float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }", "values of 's'"),
        ("(float[3] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }", "values of 's'"),
        ("(float[3] x) => (int64[1, n] y) { y = NonZero(x) }", "values of 'x'"),
        (
            f"({CUBE} x) => ({CUBE} y) {{ y = com.microsoft.FusedMatMul<transBatchA = 1>(x, x) }}",
            "transBatchA",
        ),
        (
            f"({CUBE} x) => ({CUBE} y) {{ y = com.microsoft.FusedMatMul<transBatchB = 1>(x, x) }}",
            "transBatchB",
        ),
        (
            "(float[2, 2] x) => (float[2, 2] y) {"
            ' y = com.microsoft.FusedGemm<activation = "Tanh">(x, x, x) }',
            "activation",
        ),
        ("(float[2, 2] x) => (float y) { y = Det(x) }", "Det"),  # by the engine itself
    ],
)
def test_onnx_layers_that_it_would_get_wrong_are_refused(backend, tmp_path, text, reason):
    (refusal,) = backend.support(read_model(onnx_file(tmp_path, text))).values()
    assert reason in refusal


def test_tflite_layers_that_it_would_get_wrong_are_refused(backend):
    rng = np.random.default_rng(0)
    scalar_fill = SingleOp("FILL", [constant([]), random(rng, ())], result())
    assert "empty operand" in scalar_fill.refusal(backend)
    operands = [constant([1, 3, 3, 1]), random(rng, (1, 2, 2, 1)).as_constant(), random(rng, (1, 2, 2, 1))]
    options = {"padding": 1, "stride_w": 1, "stride_h": 1, "fused_activation_function": 1}
    clamped = SingleOp("TRANSPOSE_CONV", operands, result(), "TransposeConvOptions", **options)
    assert "fused_activation_function" in clamped.refusal(backend)


def test_state_that_is_updated_in_place_falls_back():
    name = "tflm_mnist_lstm_f32.tflite"
    with dinfer.load(corpus.path(name), backends=["openvino", "litert"], threads=1) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["litert", "openvino"]
        inputs = corpus.random_inputs(name, model.inputs)
        assert_close(model.run(inputs), own_engine(corpus.path(name), inputs))


def test_a_layer_that_fails_to_compile_is_handed_back(backend, tmp_path):
    graph = read_model(onnx_file(tmp_path, "(float[2, 2] x) => (float y) { a = Neg(x) y = Det(a) }"))
    with pytest.raises(LayersFailed) as caught:
        backend.compile(graph)
    assert list(caught.value.reasons) == [graph.layers[1].name]


def on_openvino(backend, path, inputs):
    graph = read_model(path)
    assert backend.support(graph) == {}
    return dict(backend.compile(graph).run(inputs))


def test_a_shape_that_follows_from_the_inputs_shapes_is_taken(backend, tmp_path):
    text = "(float[6] x, float[a, b] z) => (float[a, b] y) { s = Shape(z) y = Reshape(x, s) }"
    path, inputs = onnx_file(tmp_path, text), {"x": floats(6), "z": floats(3, 2)}
    assert_close(on_openvino(backend, path, inputs), own_engine(path, inputs))
    with pytest.raises(InputError):
        on_openvino(backend, path, inputs | {"z": floats(3, 3)})


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMin", "ReduceL2"])
@pytest.mark.parametrize("keeps", [0, 1])
@pytest.mark.parametrize("between", ["Identity(a)", "Mul(a, one)"])
def test_a_reduction_after_a_reshape_that_moves_an_axis_of_one(backend, tmp_path, op, keeps, between):
    text = f"""(float[4, 1] x) => (float[] y) {{
        a = Reshape(x, shape) b = {between} c = {op}<keepdims = {keeps}>(b, axes) y = Concat<axis = -1>(c, c)
    }}"""
    path = onnx_file(tmp_path, text, shape=np.int64([1, 1, 4]), axes=np.int64([2]), one=np.float32(1))
    assert_close(on_openvino(backend, path, {"x": floats(4, 1)}), own_engine(path, {"x": floats(4, 1)}))


def test_int16_saturates_between_layers(backend, tmp_path):
    scales = {"x": 2**-8, "z": 2**-8, "m": 2**-8, "y": 2**-6}
    tensors = {n: TensorInfo(n, np.dtype("int16"), (4,), Quantization((s,), (0,))) for n, s in scales.items()}
    layers = [
        tflite_layer("MUL", "x x", "m", "MulOptions"),
        tflite_layer("ADD", "m z", "y", "AddOptions", pot_scale_int16=False),
    ]
    path = tflite_file(tmp_path, tflite_graph("x z", "y", layers, tensors))
    inputs = {"x": np.int16([1, 5, 50, 100]) * 256, "z": np.int16([1, 5, -50, -100]) * 256}
    assert_identical(on_openvino(backend, path, inputs), own_engine(path, inputs))


@pytest.mark.parametrize("zero", [np.int16(0), np.int16(-7), np.uint16(100)], ids=repr)
def test_a_quantization_to_16_bits_rounds_and_saturates(backend, tmp_path, zero):
    text = """(float[5] x) => (float[5] y) {
        m = Mul(x, z) q = QuantizeLinear(m, scale, zero) d = DequantizeLinear(q, scale, zero) y = Add(d, x)
    }"""
    path = onnx_file(tmp_path, text, scale=np.float32(0.5), zero=zero, z=np.float32([1, 2, 3, 4, 5]))
    inputs = {"x": np.float32([1.125, 0, -3.375, 1e5, -1e5])}
    assert_identical(on_openvino(backend, path, inputs), own_engine(path, inputs))


@pytest.mark.parametrize(
    ("layers", "fits"),
    [
        ("m = Mul(x, x) y = Greater(m, x)", False),
        ("m = Add(x, near) y = Greater(m, x)", False),
        ("f = Cast<to = 1>(x) e = Mul(f, f) m = Cast<to = 7>(e) y = Greater(m, near)", False),
        ("m = Add(x, x) y = Greater(m, x)", True),
    ],
)
def test_an_int64_that_overflows_inside_a_partition_moves_it(backend, tmp_path, layers, fits):
    path = onnx_file(tmp_path, f"(int64[2] x) => (bool[2] y) {{ {layers} }}", near=np.int64(2**31 - 10))
    inputs = {"x": np.int64([2, 2**16])}
    with contextlib.nullcontext() if fits else pytest.raises(BackendError, match="'m' has a larger value"):
        on_openvino(backend, path, inputs)
    with dinfer.load(path, backends=["openvino", "onnxruntime"]) as model:
        assert_identical(model.run(inputs), own_engine(path, inputs))


def test_a_constant_beyond_32_bits_is_refused_unless_it_bounds_a_slice(backend, tmp_path):
    text = "(int64[2] x) => (bool[2] y) { s = Slice(x, start, large) y = Less(s, large) }"
    path = onnx_file(tmp_path, text, start=np.int64([0]), large=np.int64([2**40]))
    assert list(backend.support(read_model(path))) == ["y"]


def test_a_loop_that_takes_no_turn_gives_its_first_value(tmp_path):
    text = """(int64 turns, float[2] x, float[2] z) => (float[2] y) {
        y = Loop(turns, "", x) <body = a (int64 n, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c) t = Neg(z)
        }>
    }"""
    with dinfer.load(onnx_file(tmp_path, text), backends=["openvino", "onnxruntime"]) as model:
        assert model.run({"turns": 0, "x": [1, 2], "z": [3, 4]})["y"].tolist() == [1, 2]


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_products_of_extreme_bytes_do_not_saturate(backend, tmp_path, op):
    shape, weights = ([1, 16, 2, 2], (16, 16, 1, 1)) if op == "Conv" else ([4, 16], (16, 16))
    text = f"""(float{shape} x) => (float{shape} y) {{
        q = QuantizeLinear(x, half, unsigned) d = DequantizeLinear(q, half, unsigned)
        w = DequantizeLinear(stored, half, signed) y = {op}(d, w)
    }}"""
    numbers = {"half": np.float32(0.5), "unsigned": np.uint8(0), "signed": np.int8(0)}
    path = onnx_file(tmp_path, text, stored=np.full(weights, 127, np.int8), **numbers)
    y = on_openvino(backend, path, {"x": np.full(shape, 127.5, np.float32)})["y"]
    np.testing.assert_array_equal(y, np.full(shape, 16 * 127.5 * 63.5))


@pytest.mark.parametrize("option", ["strides = [2, 2]", "pads = [1, 1, 1, 1]"])
def test_a_pointwise_convolution_by_stored_bytes_keeps_its_options(backend, tmp_path, option):
    text = f"""(float[1, 4, 4, 4] x) => (float[] y) {{
        w = DequantizeLinear(stored, half) first = Transpose<perm = [0, 3, 1, 2]>(x)
        c = Conv<{option}>(first, w) y = Transpose<perm = [0, 2, 3, 1]>(c)
    }}"""
    path = onnx_file(tmp_path, text, stored=np.ones((2, 4, 1, 1), np.int8), half=np.float32(0.5))
    inputs = {"x": floats(1, 4, 4, 4)}
    assert_close(on_openvino(backend, path, inputs), own_engine(path, inputs))
