"""Layers with state, bodies or custom options, hybrid and packed weights, and what is refused."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from flatbuffers import flexbuffers

from dinfer.backend import InputError
from dinfer.compiler.lowering import CannotLower, lower
from dinfer.ir.graph import STRING, TensorInfo
from tests.compiler.lowering.tflite_to_onnx.judging import BACKEND, HYBRID_SHARE, check
from tests.support.draw import SAME, Draw
from tests.support.layer_generators import slice_by_lengths, spread_shape
from tests.support.models import floats, tflite_graph, tflite_layer
from tests.support.single_op import SingleOp, Tensor, constant, quantization, random, result

BATCH, STEPS, DEPTH, CELLS = 3, 4, 5, 8
RELU6, TANH = 3, 4


@pytest.fixture
def draw():
    return Draw(np.random.default_rng(7), "float32", powers_of_two=False)


def small(draw, *shape):
    return constant(draw.rng.normal(0, 0.5, shape), "float32")


def check_three_requests(draw, op, **bounds):
    requests = [{name: draw.data(feed.shape).value for name, feed in op.feeds.items()} for _ in range(3)]
    check(op.graph, requests, **bounds)


@pytest.mark.parametrize("features", ["", "coupled peephole", "peephole projection normalized"])
@pytest.mark.parametrize("form", ["time first", "batch first", "one step"])
def test_lstm(draw, features, form):
    size = 6 if "projection" in features else CELLS

    def per_gate(*shape, count=4, feature=""):
        gates = range("coupled" in features, count) if feature in features else ()
        return [small(draw, *shape) if gate in gates else None for gate in range(count)]

    shape = {"time first": (STEPS, BATCH), "batch first": (BATCH, STEPS), "one step": (BATCH,)}[form]
    operands = [
        draw.data((*shape, DEPTH)),
        *per_gate(CELLS, DEPTH) + per_gate(CELLS, size) + per_gate(CELLS, count=3, feature="peephole"),
        *per_gate(CELLS),
        *([small(draw, size, CELLS), small(draw, size)] if "projection" in features else [None, None]),
        *(draw.data((BATCH, width)).as_variable() for width in (size, CELLS)),
        *per_gate(CELLS, feature="normalized"),
    ]
    options = {"fused_activation_function": RELU6 if features else TANH, "cell_clip": 0.8, "proj_clip": 0.4}
    if form == "one step":
        op = SingleOp("LSTM", operands, result(), "LSTMOptions", **options)
    else:
        options["time_major"], table = form == "time first", "UnidirectionalSequenceLSTMOptions"
        op = SingleOp("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, result(), table, **options)
    check_three_requests(draw, op, free={"in0": [1]} if form == "batch first" else {})


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_rnn(draw, is_hybrid):
    matrices = [
        draw.weights((CELLS, depth), "int8").as_constant() if is_hybrid else small(draw, CELLS, depth)
        for depth in (DEPTH, CELLS)
    ]
    rest = [*matrices, small(draw, CELLS), draw.data((BATCH, CELLS)).as_variable()]
    for op, table, shape in [
        ("RNN", "RNNOptions", (BATCH, DEPTH)),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions", (BATCH, 2, DEPTH)),
    ]:
        layer = SingleOp(op, [draw.data(shape), *rest], result(), table, fused_activation_function=1)
        check_three_requests(draw, layer, share_of_peak=HYBRID_SHARE if is_hybrid else 1e-4)


@pytest.mark.parametrize(("weights", "per_channel"), [("int8", True), ("int8", False), ("uint8", False)])
def test_hybrid_products(draw, weights, per_channel):
    dense = draw.weighted(draw.data((4, 30)), (9, 30), 0, weights, "float32", per_channel)
    conv = draw.weighted(draw.image(4), (5, 3, 3, 4), 0, weights, "float32", per_channel)
    for op in (
        SingleOp("FULLY_CONNECTED", *dense, "FullyConnectedOptions"),
        SingleOp("CONV_2D", *conv, "Conv2DOptions", padding=SAME, stride_h=1, stride_w=2),
    ):
        check(op.graph, [op.feeds], share_of_peak=HYBRID_SHARE)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("op", ["EQUAL", "LESS"])
def test_comparing_every_pair_of_quantized_values(op, dtype):
    draw = Draw(np.random.default_rng(1), dtype, powers_of_two=False)
    left, right = draw.every_value(0.003), draw.every_value(0.002)
    operands = [replace(left, value=left.value.reshape(-1, 1)), replace(right, value=right.value.reshape(-1))]
    layer = SingleOp(op, operands, result("bool"))
    check(layer.graph, [layer.feeds])


def test_floor_division_at_the_end_of_the_range():
    op = SingleOp("FLOOR_DIV", [Tensor(np.int8([-128, 127])), Tensor(np.int8([100, -100]))], result("int8"))
    check(op.graph, [op.feeds])


def test_one_pixel_resized_to_a_size_that_a_request_gives(draw):
    op = SingleOp(
        "RESIZE_NEAREST_NEIGHBOR",
        [draw.data((2, 1, 1, 3)), Tensor(np.int32([3, 5]))],
        result(),
        "ResizeNearestNeighborOptions",
    )
    check(op.graph, [op.feeds])


def test_sparse_weights_are_made_dense():
    level = {"$table": "DimensionMetadata", "format": 0, "dense_size": 2}
    compressed = {"$table": "DimensionMetadata", "format": 1}
    for name, values in {"array_segments": (0, 1, 3), "array_indices": (2, 0, 1)}.items():
        compressed |= {f"{name}_type": 1, name: {"$table": "Int32Vector", "values": values}}
    sparsity = {
        "$table": "SparsityParameters",
        "traversal_order": (0, 1),
        "dim_metadata": (level, compressed),
    }
    layers = [tflite_layer("DENSIFY", "w", "d"), tflite_layer("ADD", "x d", "y")]
    graph = tflite_graph("x", "y", layers, dict.fromkeys("xdy", (2, 3)), w=floats(3))
    sparse = TensorInfo("w", np.dtype("float32"), (2, 3), details={"sparsity": sparsity})
    check(replace(graph, tensors={**graph.tensors, "w": sparse}), [{"x": floats(2, 3)}])


def test_local_response_normalization(draw):
    """LiteRT's reference kernel drops the last neighbour, so its default one is the judge."""
    for radius in (1, 2, 9):
        options = {"radius": radius, "bias": 1.5, "alpha": 0.2, "beta": 0.75}
        op = SingleOp(
            "LOCAL_RESPONSE_NORMALIZATION",
            [draw.image(7)],
            result(),
            "LocalResponseNormalizationOptions",
            **options,
        )
        check(op.graph, [op.feeds], reference_kernels=False)


def test_mediapipe_transposed_convolution(draw):
    """Only XNNPACK has a kernel for it."""
    for _ in range(4):
        data, options, shape = draw.image(3), draw.sliding(), (2, draw.size(3, 5), draw.size(3, 4), 3)
        op = SingleOp(
            "CUSTOM:Convolution2DTransposeBias",
            [data, small(draw, *shape), small(draw, 2)],
            result(shape=spread_shape(draw, data, shape[1:3], 2, options)),
            custom_options=struct.pack(
                "<3i", options["padding"] + 1, options["stride_w"], options["stride_h"]
            ),
        )
        check(op.graph, [op.feeds], reference_kernels=False)


def detector(rng, **changes):
    """Its scores take 16 values, so that many are equal, and some equal the threshold."""
    options = {"num_classes": 3, "max_detections": 12, "max_classes_per_detection": 1}
    options |= {"nms_score_threshold": 0.75, "nms_iou_threshold": 0.4, "detections_per_class": 5}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0} | changes
    operands = [
        random(rng, (1, 200, 4), "uint8", 0.02, 128),
        Tensor(rng.integers(0, 16, (1, 200, 4), np.uint8), quantization(1 / 16)),
        Tensor(rng.integers(50, 180, (200, 4), np.uint8), quantization(1 / 255), is_constant=True),
    ]
    encoded = bytes(flexbuffers.Dumps(options))
    return SingleOp("CUSTOM:TFLite_Detection_PostProcess", operands, [result()] * 4, custom_options=encoded)


@pytest.mark.parametrize("is_regular", [False, True])
def test_detection(draw, is_regular):
    op = detector(draw.rng, use_regular_nms=is_regular)
    check(op.graph, [op.feeds])


@pytest.mark.parametrize("is_regular", [False, True])
def test_no_detection_gives_zeros(draw, is_regular):
    """LiteRT leaves the places beyond the last detection as it found them, so it is no judge."""
    outputs = detector(draw.rng, use_regular_nms=is_regular, nms_score_threshold=2.0).run(BACKEND)
    assert [(x.shape, x.any()) for x in outputs] == [(s, False) for s in [(1, 12, 4), (1, 12), (1, 12), (1,)]]


COUNT, FLAG = (TensorInfo(name, np.dtype(dtype), (1,)) for name, dtype in [("n", "int32"), ("flag", "bool")])


def applying(op):
    return tflite_graph("a", "c", [tflite_layer(op, "a w", "c")], dict.fromkeys("ac", (2,)), w=floats(2))


def branching(then, otherwise):
    bodies = {"then_subgraph_index": applying(then), "else_subgraph_index": applying(otherwise)}
    layers = [tflite_layer("IF", "flag x", "y", "IfOptions", **bodies)]
    return tflite_graph("flag x", "y", layers, {"flag": FLAG, "x": (2,), "y": (2,)})


def test_if():
    check(
        branching("ADD", "MUL"),
        [{"flag": np.array([flag]), "x": floats(2, seed=1)} for flag in (True, False)],
    )


def test_while_with_a_value_that_grows():
    tensors = {"n": COUNT, "m": replace(COUNT, name="m"), "flag": FLAG, "x": (2,), "y": (2,)}
    turn = [
        tflite_layer("SUB", "n one", "m"),
        tflite_layer("CONCATENATION", "x x", "y", "ConcatenationOptions"),
    ]
    bodies = {
        "cond_subgraph_index": tflite_graph(
            "n x", "flag", [tflite_layer("GREATER", "n zero", "flag")], tensors, zero=np.int32([0])
        ),
        "body_subgraph_index": tflite_graph("n x", "m y", turn, tensors, one=np.int32([1])),
    }
    graph = tflite_graph("n x", "y", [tflite_layer("WHILE", "n x", "m y", "WhileOptions", **bodies)], tensors)
    check(graph, [{"n": np.int32([count]), "x": floats(2)} for count in (3, 0, 1)])


def test_a_composite_is_its_decomposition():
    options = {"name": b"example.scale", "decomposition_subgraph_index": applying("MUL")}
    options["composite_attributes"] = tuple(flexbuffers.Dumps({}))
    layers = [tflite_layer("STABLEHLO_COMPOSITE", "x", "y", "StableHLOCompositeOptions", **options)]
    check(tflite_graph("x", "y", layers, dict.fromkeys("xy", (2,))), [{"x": floats(2, seed=1)}])


def test_a_refusal_inside_a_body_is_the_layers():
    assert (
        "in its body, 'c' is refused: no rule lowers ATAN2" in BACKEND.support(branching("ADD", "ATAN2"))["y"]
    )


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_bounds_is_an_error_as_in_litert(index):
    with pytest.raises(InputError, match="out of data bounds"):
        SingleOp("GATHER", [Tensor(floats(3)), Tensor(np.int32([index]))], result()).run(BACKEND)


@pytest.mark.parametrize("op", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_dividing_an_integer_by_zero_is_an_error_and_no_crash(op):
    with pytest.raises(InputError, match="by zero"):
        SingleOp(op, [Tensor(np.int32([4])), Tensor(np.int32([0]))], result("int32")).run(BACKEND)


@pytest.mark.parametrize(("begin", "end"), [(-9, -9), (3, 2**31 - 1), (9, -9), (-2, 0)])
def test_a_backward_slice_with_bounds_outside_its_axis(begin, end):
    data, bounds = floats(5), [constant([bound]) for bound in (begin, end, -1)]
    (taken,) = SingleOp("STRIDED_SLICE", [Tensor(data), *bounds], result()).run(BACKEND)
    np.testing.assert_array_equal(taken, data[begin:end:-1], strict=True)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_slice_by_lengths_may_reach_the_back_from_a_negative_begin(is_constant):
    op = slice_by_lengths(is_constant)  # LiteRT crashes on computed lengths
    np.testing.assert_array_equal(op.run(BACKEND)[0], op.feeds["in0"][2:, 1:2, 1:], strict=True)


WORDS = random(np.random.default_rng(0), 4, "int16", 0.1)
BYTES = random(np.random.default_rng(0), 4, "int8", 0.1)
TEXT = Tensor(np.array([b"a"], STRING))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (SingleOp("ADD", [WORDS, WORDS], WORDS.alike()), "'in0' is quantized as int16"),
        (SingleOp("REDUCE_PROD", [BYTES, constant([0])], BYTES.alike()), "rounds a quantized product"),
        (SingleOp("NEG", [BYTES], result("int8", 0.1, 20)), "has a zero point or changes the scale"),
        (SingleOp("FLOOR_DIV", [BYTES, BYTES], BYTES.alike()), "divides the stored values"),
        (SingleOp("RESHAPE", [TEXT, constant([1])], TEXT.alike()), "has the type string"),
        (
            SingleOp("SUM", [BYTES, Tensor(np.int32([0]))], BYTES.alike()),
            "list of axes is computed at run time",
        ),
        (SingleOp("ADD", [Tensor(floats(2)), Tensor(floats(3))], result()), "ONNX's Add does not take"),
        (SingleOp("TRANSPOSE", [BYTES, constant([5])], BYTES.alike()), "do not fit together"),
        (
            SingleOp("ABS", [Tensor(floats(2))], result("int32")),
            "'out0' is int32, where its operands make it",
        ),
        (detector(np.random.default_rng(0), max_classes_per_detection=2), "several classes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(op, reason):
    assert reason in op.refusal(BACKEND)
    with pytest.raises(CannotLower, match=reason):
        lower(op.graph, "onnx")


def test_what_onnx_has_and_onnxruntime_lacks_is_refused_by_the_backend_alone():
    op = SingleOp("SUM", [Tensor(np.zeros(2, np.uint32)), constant([0])], result("uint32"))
    assert [layer.op_type for layer in lower(op.graph, "onnx").layers] == ["ReduceSum", "Squeeze"]
    assert op.refusal(BACKEND).startswith("as ONNX's ReduceSum, ")
