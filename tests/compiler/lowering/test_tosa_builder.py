"""What the builder does for every rule, and the integer operations that rules are made of."""

import numpy as np
import pytest

from dinfer.compiler.lowering import CannotLower, Lowering
from dinfer.compiler.lowering.tosa import INT8, INT16, INT32, INT48, TosaBuilder, integers, movement, windows
from dinfer.errors import BackendError, InputError, ModelError
from dinfer.ir.dialects import write_model
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer_workers.backends.tosa.engine import Program
from tests.support import tosa
from tests.support.models import floats, ops_of, tflite_graph, tflite_layer


def build(formula, x, dtype=None, quantization=None, **constants):
    """One layer whose rule is `formula`, of its input and then its constants."""
    lowering = Lowering(TosaBuilder)
    lowering.rule("X")(lambda builder, layer: builder.write("y", formula(*map(builder.read, layer.inputs))))
    infos = {"x": TensorInfo("x", x.dtype, x.shape, quantization), "y": TensorInfo("y", dtype or x.dtype)}
    layer = tflite_layer("X", " ".join(["x", *constants]), "y")
    return lowering.lower(tflite_graph("x", "y", [layer], infos, **constants))


def run(graph, x):
    return tosa.arm_model().run(Program(graph), {"x": x})[0]


def test_transposes_cancel_across_elementwise_work():
    x = floats(2, 3, 4)
    graph = build(lambda x: (x.transpose(2, 0, 1) * floats(3) + 1).transpose(1, 2, 0), x)
    assert ops_of(graph.layers) == ["MUL", "ADD"]
    np.testing.assert_array_equal(run(graph, x), x * floats(3, 1) + 1)


def test_a_weight_that_is_only_reshaped_is_not_copied():
    graph = build(lambda x, w: x + w.reshape(2, 3), floats(2, 3), w=(weights := floats(6)))
    (weight,) = graph.constants.values()
    assert weight.source == weights.tobytes()


def test_a_result_that_is_the_input_gets_an_identity():
    graph = build(lambda x: x.reshape(6).reshape(2, 3), x := floats(2, 3))
    assert (ops_of(graph.layers), graph.inputs, graph.outputs) == (["IDENTITY"], ("x",), ("y",))
    np.testing.assert_array_equal(run(graph, x), x)


def test_unsigned_bytes_are_converted_at_the_edges():
    graph = build(lambda x, w: movement.concat([x, w], 0), x := np.uint8([0, 127, 255]), w=np.uint8([128, 1]))
    assert ops_of(graph.layers) == ["RESCALE", "CONCAT", "RESCALE"]
    np.testing.assert_array_equal(run(graph, x), np.uint8([0, 127, 255, 128, 1]), strict=True)


@pytest.mark.parametrize(("dtype", "zero"), [(INT8, -9), (INT16, 0)])
def test_an_integer_convolution_gives_sums_to_rescale(dtype, zero):
    rng, scales = np.random.default_rng(0), [2.0**-10, 2.0**-11]
    x, w = (rng.integers(-127, 128, shape) for shape in ((1, 1, 4, 3), (2, 1, 1, 3)))
    bias = [-(2**34), 2**33] if dtype == INT16 else [-4000, 3000]
    scales = [scale * 2.0**-12 for scale in scales] if dtype == INT16 else scales

    def formula(x, w):
        offsets = x.builder.constant(bias, INT48 if dtype == INT16 else INT32)
        sums = windows.convolve(x, w, offsets, windows.Window((1, 1), (1, 1), (1, 1), [(0, 0)] * 2))
        return integers.rescale(sums, scales, dtype, rounding="SINGLE_ROUND")

    graph = build(formula, x.astype(dtype), quantization=Quantization((1,), (zero,)), w=w.astype(INT8))
    expected = np.floor(((x - zero) @ w[:, 0, 0].T + bias) * scales + 0.5)
    np.testing.assert_array_equal(run(graph, x.astype(dtype)), expected)


def test_a_table_has_an_entry_for_each_byte():
    x, entries = np.int8([-128, -1, 0, 127]), np.random.default_rng(0).permutation(256) - 128
    np.testing.assert_array_equal(
        run(build(lambda x: integers.table(x, entries), x), x), entries[x.astype(int) + 128]
    )


def test_a_table_for_int16_interpolates():
    x = np.int16([-32768, -64, 0, 32767])
    graph = build(lambda x: integers.table(x, np.arange(-256, 257)), x, INT32)
    np.testing.assert_array_equal(run(graph, x), x)


def test_a_rescale_takes_zero_points_that_its_operator_does_not():
    x = np.int16([-32768, 5, 9, 32767])
    graph = build(lambda x: integers.rescale(x, 2, INT16, input_zero=5, output_zero=-100), x)
    assert run(graph, x).tolist() == [-32768, -100, -92, 32767]


@pytest.mark.parametrize("scale", [1, 0.75, 1 - 2.0**-40, 3e-7, 1e-13, 1000.1])
def test_multipliers_are_as_exact_as_their_bits_allow(scale):
    multiplier, shift = integers.multiplier_and_shift(scale)
    assert 0 < multiplier < 2**31
    assert 2 <= shift <= 62
    assert abs(multiplier - scale * 2**shift) <= 1


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda x: x + x, "TOSA's ADD takes no int8"),
        (lambda x: x.reshape(*[1] * 6, 4), "7 axes, and TOSA allows 6"),
        (lambda x: movement.crop(x, [0], [0]), "TOSA has no empty ones"),
        (lambda x: movement.tile(x, [2**30]), "over TOSA's limit of 2 GiB"),
        (lambda x: x.reshape(3), r"do not fit together \(\[4\] cannot be reshaped to \[3\]\)"),
        (lambda x: x * x, "its result is int8, where TOSA gives int32"),
    ],
)
def test_what_would_be_invalid_is_refused(formula, reason):
    with pytest.raises(CannotLower, match=reason):
        build(formula, np.zeros(4, INT8))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: movement.concat([x, x], 0), [-300, 7, -300, 7]),
        (lambda x: movement.pad(x, [(1, 1)], movement.crop(x, [1], [1])), [7, -300, 7, 7]),
    ],
    ids=["joining int16", "padding with a computed value"],
)
def test_what_only_arm_s_model_would_allow_is_built_otherwise(tmp_path, formula, expected):
    graph = build(formula, x := np.int16([-300, 7]))
    write_model(graph, path := tmp_path / "model.tosa")
    tosa.validate(path)
    assert run(graph, x).tolist() == expected


def test_a_fault_in_a_run_is_an_error_and_not_junk():
    graph = build(lambda x: x + x, np.int32([0]))
    for _ in range(2):  # each error has only its own run's message
        with pytest.raises(BackendError, match=r"TOSA_UNPREDICTABLE: REQUIRE[ -~]*overflow") as raised:
            run(graph, np.int32([2**30]))
        assert str(raised.value).count("overflow") == 1
        assert run(graph, np.int32([4])).tolist() == [8]


def test_an_index_out_of_range_is_the_request_s_fault():
    graph = build(lambda x, w: movement.gather(w, x, 0), np.int32([0]), w=np.int32([7, 8]))
    assert run(graph, np.int32([1])).tolist() == [8]
    with pytest.raises(InputError, match="index"):
        run(graph, np.int32([2]))


def test_an_input_of_another_type_with_as_many_bytes_is_refused():
    with pytest.raises(InputError, match=r"'x' is int32 \[2\]; expected float32 \[2\]"):
        run(build(lambda x: x + 1, floats(2)), np.int32([1, 2]))


def test_an_unused_input_stays_unless_tosa_lacks_its_type():
    def with_unused(dtype):
        infos = {"x": (2,), "y": (2,), "unused": TensorInfo("unused", np.dtype(dtype), (1,))}
        return tflite_graph("unused x", "y", [tflite_layer("LEAKY_RELU", "x", "y")], infos)

    feeds = {"unused": np.int32([1]), "x": np.float32([-1, 2])}
    assert tosa.run(with_unused("int32"), feeds)[0].tolist() == [0, 2]
    with pytest.raises(ModelError, match="'unused' is int64, which TOSA does not have"):
        tosa.lowered(with_unused("int64"))
