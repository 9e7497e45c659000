"""The exact operators, shapes and values of the layers that are one-to-many, alone and within a network."""

import numpy as np
import pytest

import dinfer
from dinfer.compiler.network import graph_of
from tests.support import tosa
from tests.support.models import floats

IMAGE = (1, 3, 3, 1)


@pytest.fixture(params=["alone", "within a network"])
def lower_and_run(request):
    """Gives the operators that `add(network, x)` lowers to, and its results on the tosa backend."""
    tosa.tosa_python()
    is_alone = request.param == "alone"

    def attempt(dialect, x, add, quantization=None):
        network, fed = dinfer.Network(dialect), x if is_alone else np.concatenate([x, x + 1])
        source = network.input("x", fed.shape, x.dtype, quantization=quantization)
        results = add(network, source if is_alone else network.split(source, 2, name="neighbour")[0])
        for place, result in enumerate(results if isinstance(results, tuple) else [results]):
            network.output(result if is_alone else with_a_second_item(network, result, f"neighbour{place}"))
        graph = graph_of(network)
        own = [layer.name for layer in graph.layers if not layer.name.startswith("neighbour")]
        with dinfer.load(network, backends="tosa", fallback=False) as model:
            outputs = [output[:1] for output in model.run({"x": fed}).values()]
        return [entry for name in own for entry in tosa.operators(graph, name)], outputs

    return attempt


def with_a_second_item(network, tensor, name):
    if network.dialect == "onnx":
        return network.layer("Pad", [tensor, [0, 0, 0, 0, 1, 0, 0, 0]], name=name)
    margins = np.int32([[0, 1], [0, 0], [0, 0], [0, 0]])
    shape = (2, *tensor.shape[1:])
    return network.layer("PAD", [tensor, margins], shape=shape, quantization=tensor.quantization, name=name)


def counting_pool(network, x):
    if network.dialect == "tflite":
        return network.average_pool2d(x, 2, stride=2, padding=1, count_padding=True)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "count_include_pad": 1}
    return network.layer("AveragePool", [x], window)


def test_a_pool_that_counts_its_padding_pads_first(lower_and_run):
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 4, 4, 1)
    operators, (y,) = lower_and_run("tflite", x, counting_pool)
    assert operators == [("PAD", (1, 6, 6, 1)), ("AVG_POOL2D", (1, 3, 3, 1))]
    assert y.reshape(3, 3).tolist() == [[0.25, 1.25, 1], [3.5, 8.5, 5], [3.25, 7.25, 4]]


def test_onnx_s_pool_is_the_same_but_for_the_layout(lower_and_run):
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    operators, (y,) = lower_and_run("onnx", x, counting_pool)
    assert operators[:3] == [("PAD", (1, 1, 6, 6)), ("RESHAPE", (1, 6, 6, 1)), ("AVG_POOL2D", (1, 3, 3, 1))]
    assert operators[3:] in ([("RESHAPE", (1, 1, 3, 3))], [])  # a neighbour may do with channels last
    assert y.reshape(3, 3).tolist() == [[0.25, 1.25, 1], [3.5, 8.5, 5], [3.25, 7.25, 4]]


def test_such_a_pool_has_no_padding_of_its_own():
    network = dinfer.Network("tflite")
    network.output(counting_pool(network, network.input("x", (1, 4, 4, 1))))
    _, pool = tosa.lowered(graph_of(network)).layers
    assert (pool.attributes["kernel"], pool.attributes["stride"]) == ((2, 2), (2, 2))
    assert pool.attributes["pad"] == (0, 0, 0, 0)


def test_quantized_data_is_padded_with_its_zero_point(lower_and_run):
    x = (4 * np.arange(1, 17) - 20).astype(np.int8).reshape(1, 4, 4, 1)
    operators, (y,) = lower_and_run("tflite", x, counting_pool, quantization=(0.25, -20))
    assert operators == [("PAD", (1, 6, 6, 1)), ("AVG_POOL2D", (1, 3, 3, 1))]
    assert (y.reshape(3, 3) + 20).tolist() == [[1, 5, 4], [14, 34, 20], [13, 29, 16]]


def test_quantizing_floats_multiplies_adds_and_casts(lower_and_run):
    x = np.float32([-1.25, -0.75, -0.25, 0, 0.25, 0.75, 1.25, 1000.3, -3e9]).reshape(IMAGE)
    operators, (y,) = lower_and_run("tflite", x, lambda network, x: network.quantize(x, "int32", (0.5, 10)))
    assert operators == [("MUL", IMAGE), ("ADD", IMAGE), ("CAST", IMAGE)]
    # Halves go to even numbers, where TFLite's would go away from zero.
    assert (y.dtype, y.ravel().tolist()) == (np.int32, [8, 8, 10, 10, 10, 12, 12, 2011, -(2**31)])


def test_the_scale_and_the_zero_point_are_its_two_float_constants():
    network = dinfer.Network("tflite")
    network.output(network.quantize(network.input("x", IMAGE), "int32", (0.5, 10)))
    graph = tosa.lowered(graph_of(network))
    constants = [dinfer.backend.constant_value(graph, name) for name in graph.constants]
    assert [value.tolist() for value in constants if value.dtype == np.float32] == [[[[[2]]]], [[[[10]]]]]


@pytest.mark.parametrize("result", ["int8", "int16", "int32"])
@pytest.mark.parametrize("source", ["int8", "int16", "int32"])
def test_quantizing_integers_is_one_rescale(lower_and_run, source, result):
    x = np.array([-128, -100, -7, -1, 0, 3, 9, 100, 126], source).reshape(IMAGE)
    zero_in, zero_out = (5 if source == "int8" else 0), (-3 if result == "int8" else 0)

    def add(network, x):
        return network.layer("QUANTIZE", [x], dtype=result, shape=IMAGE, quantization=(0.25, zero_out))

    operators, (y,) = lower_and_run("tflite", x, add, quantization=(0.75, zero_in))
    assert operators == [("RESCALE", IMAGE)]
    limits = np.iinfo(result)
    expected = ((x.astype(int) - zero_in) * 3 + zero_out).clip(limits.min, limits.max)
    np.testing.assert_array_equal(y, expected.astype(result), strict=True)


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
def test_a_split_is_a_slice_for_each_result(lower_and_run, dialect):
    x = floats(1, 18, 4, 4)
    operators, parts = lower_and_run(dialect, x, lambda network, x: network.split(x, 3, axis=1))
    assert operators == [("SLICE", (1, 6, 4, 4))] * 3
    np.testing.assert_array_equal(parts, np.split(x, 3, axis=1))


def leaky_relu(alpha):
    def add(network, x):
        if network.dialect == "onnx":
            return network.leaky_relu(x, alpha)
        return network.layer("LEAKY_RELU", [x], {"alpha": alpha}, shape=x.shape, quantization=x.quantization)

    return add


@pytest.mark.parametrize(("alpha", "choice"), [(0.01, "MAXIMUM"), (2.5, "MINIMUM")])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
def test_a_float_leaky_relu_chooses_between_two_slopes(lower_and_run, dialect, dtype, alpha, choice):
    x = floats(*IMAGE).astype(dtype)
    operators, (y,) = lower_and_run(dialect, x, leaky_relu(alpha))
    assert operators == [("MUL", IMAGE), (choice, IMAGE)]
    np.testing.assert_array_equal(y, np.where(x < 0, x * np.array(alpha, dtype), x), strict=True)


@pytest.mark.parametrize(("alpha", "choice"), [(0.01, "MAXIMUM"), (3, "MINIMUM")])
@pytest.mark.parametrize(("dtype", "scale"), [("int32", 0.15), ("int16", 0.35), ("int8", 0.75)])
def test_an_integer_leaky_relu_chooses_between_two_rescales(lower_and_run, dtype, scale, alpha, choice):
    x = np.array([-128, -90, -40, -1, 0, 1, 7, 90, 126], dtype).reshape(IMAGE)
    operators, (y,) = lower_and_run("tflite", x, leaky_relu(alpha), quantization=(scale, 0))
    assert operators == [("RESCALE", IMAGE), ("RESCALE", IMAGE), (choice, IMAGE), ("RESCALE", IMAGE)]
    expected = np.where(x < 0, np.round(x * float(alpha)), x).clip(np.iinfo(dtype).min, None)
    np.testing.assert_array_equal(y, expected.astype(dtype), strict=True)


def test_a_uint8_leaky_relu_is_refused(lower_and_run):
    with pytest.raises(dinfer.Error, match="Failed to assign a backend to each layer") as raised:
        lower_and_run("tflite", np.zeros(IMAGE, np.uint8), leaky_relu(0.01), quantization=(0.5, 128))
    assert "TOSA has no RESCALE between uint8 and int32" in str(raised.value)


def test_the_next_backend_takes_a_uint8_leaky_relu():
    tosa.tosa_python()
    network = dinfer.Network("tflite")
    network.output(network.leaky_relu(network.input("x", [3], "uint8", quantization=(0.5, 128)), 0.25), "y")
    with dinfer.load(network, backends="tosa,reference", keep_slivers=True) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["reference"]
        assert model.run({"x": np.uint8([0, 128, 200])})["y"].tolist() == [96, 128, 200]
