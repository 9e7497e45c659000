"""What shows only when layers are joined: transposes, fused integer kernels, boundaries and profiles."""

from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.compiler.lowering import lower
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Layer, TensorInfo
from tests.compiler.lowering.tflite_to_onnx.judging import BACKEND, check, with_free_axes
from tests.compiler.passes.cases import SAME, conv, inputs_for, int32, op, ops, pool, tflite_case
from tests.compiler.passes.random_graphs import RandomGraph
from tests.support.draw import Draw
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, ops_of
from tests.support.single_op import SingleOp, quantization

CONSTANTS = {
    "w": floats(4, 3, 3, 4) / 4,
    "wide": floats(4, 1, 1, 8),
    "dense": floats(4, 4),
    "half": floats(4).astype(np.float16),
    "bias": floats(4),
    "space": int32(1, 2),
    "last": np.int32(3),
    "gate": int32(-1, 1, 1, 4),
    "pads": int32((0, 0), (1, 0), (0, 2), (0, 0)),
    "channels": int32((0, 0), (0, 0), (0, 0), (0, 2)),
    "start": int32(0, 1, 0, 1),
    "size": int32(-1, 4, 5, 2),
    "odd": int32(9, 10),
}
# Each leads from the result `a` of one convolution to the operand `z` of the next.
BLOCKS = {
    "residual": [*ops("b = RELU a"), conv("c = CONV_2D b w bias", SAME), *ops("z = ADD b c")],
    "branches": [
        pool("b = MAX_POOL_2D a", SAME),
        op("c = CONCATENATION a b", "ConcatenationOptions", axis=-1),
        conv("z = CONV_2D c wide bias"),
    ],
    "excitation": [
        op("b = MEAN a space", "ReducerOptions"),
        op("c = FULLY_CONNECTED b dense bias", "FullyConnectedOptions"),
        *ops("d = LOGISTIC c; e = RESHAPE d gate; z = MUL a e"),
    ],
    "half slopes": ops("b = DEQUANTIZE half; c = PRELU a b; z = HARD_SWISH c"),
    "pads and slices": [
        *ops("b = SLICE a start size; c = PAD b channels"),
        op("z = MIRROR_PAD c pads", "MirrorPadOptions", mode=1),
    ],
    "split": [
        op("b c = SPLIT last a", "SplitOptions", num_splits=2),
        op("z = CONCATENATION c b", "ConcatenationOptions", axis=3),
    ],
    "resizing": ops("b = RESIZE_NEAREST_NEIGHBOR a odd; c = L2_NORMALIZATION b; z = RESIZE_BILINEAR c odd"),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_only_the_transposes_at_the_edges_remain(tmp_path, block):
    layers = [conv("a = CONV_2D x w bias", SAME), *BLOCKS[block], conv("y = CONV_2D z w bias", SAME)]
    path = tflite_case(tmp_path, {"x": (2, 6, 7, 4)}, layers, **CONSTANTS)
    for free in ({}, {"x": [0]}):
        lowered = lower(with_free_axes(read_model(path), free), "onnx")
        transposes = [layer for layer in lowered.layers if layer.op_type == "Transpose"]
        assert [(x.inputs == ("x",), x.outputs == ("y",)) for x in transposes] == [
            (True, False),
            (False, True),
        ]
        inputs = inputs_for(path)
        assert_close(BACKEND.compile(lowered).run(inputs), own_engine(path, inputs, reference_kernels=True))


def test_random_graphs(tmp_path):
    for seed in range(16):
        (folder := tmp_path / str(seed)).mkdir()
        path = RandomGraph("tflite", seed).write(folder)
        with dinfer.load(path, backends=["onnxruntime"], stages=1 + seed % 2, threads=1) as model:
            assert_close(
                model.run(inputs_for(path)), own_engine(path, inputs_for(path), reference_kernels=True)
            )


def between_bytes(graph, copies):
    """Copies of the one int8 layer, which share its weights, with uint8 before and after.

    onnxruntime uses its integer kernels for int8 only inside a model.
    """

    def unsigned(info, name):
        shifted = quantization(info.quantization.scales, info.quantization.zero_points[0] + 128)
        return TensorInfo(name, np.dtype("uint8"), info.shape, shifted)

    tensors, layers, outputs = {**graph.tensors, "x": unsigned(graph.tensors["in0"], "x")}, [], []
    for copy in range(copies):
        source, inner, output = (f"{name}{copy}" for name in ("source", "inner", "y"))
        tensors[source], tensors[inner] = (
            replace(tensors["in0"], name=source),
            replace(tensors["out0"], name=inner),
        )
        tensors[output], (layer,) = unsigned(tensors["out0"], output), graph.layers
        layers += [
            Layer(source, "tflite.QUANTIZE", ("x",), (source,)),
            replace(layer, name=inner, inputs=(source, *layer.inputs[1:]), outputs=(inner,)),
            Layer(output, "tflite.QUANTIZE", (inner,), (output,)),
        ]
        outputs.append(output)
    return replace(graph, inputs=("x",), outputs=tuple(outputs), tensors=tensors).with_layers(layers)


@pytest.mark.parametrize("copies", [1, 2], ids=["own weights", "shared weights"])
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_integer_kernels_do_not_saturate(kind, copies):
    """Weights and data cover their whole range, so pairs of products pass 16 bits."""
    draw = Draw(np.random.default_rng(3), "int8", powers_of_two=False)
    shape, axis, table, kernel = {
        "CONV_2D": ((16, 3, 3, 16), 0, "Conv2DOptions", "QLinearConv"),
        "DEPTHWISE_CONV_2D": ((1, 3, 3, 16), 3, "DepthwiseConv2DOptions", "QLinearConv"),
        "FULLY_CONNECTED": ((16, 16), 0, "FullyConnectedOptions", "QGemm"),
    }[kind]
    data = draw.image(16) if len(shape) == 4 else draw.data((40, 16))
    (data, weights, bias), _ = draw.weighted(data, shape, axis, "int8", "int32", per_channel=True)
    options = {"stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
    single = SingleOp(kind, [data, weights.as_constant(), bias], draw.result(0.3), table, **options)
    graph, feeds = between_bytes(single.graph, copies), {"x": data.value.view(np.uint8) ^ 128}
    check(graph, [feeds])
    assert kernel in {time.op for time in times_of(graph, feeds)}


def test_each_rounding_of_the_file_is_kept(tmp_path):
    """onnxruntime would quantize the float weights, and merge the two roundings after them."""
    layers = [*ops("a = DEQUANTIZE x"), conv("b = CONV_2D a w bias"), *ops("c = QUANTIZE b; d = QUANTIZE c")]
    types = {"x": ("int8", 0.1, 3), "c": ("int8", 0.5, 0), "d": ("int8", 0.01, 0), "y": ("uint8", 0.01, 128)}
    path = tflite_case(
        tmp_path, {"x": (1, 9, 9, 4)}, layers + ops("y = QUANTIZE d"), types=types, **CONSTANTS
    )
    check(read_model(path), [inputs_for(path)], steps=0)


def times_of(graph, inputs):
    times = []
    with BACKEND.compile(graph).timed(inputs, times.append) as workload:
        workload.run(inputs)
    return times


def test_a_profile_names_the_tflite_layers(tmp_path):
    layers = [
        conv("a = CONV_2D x w bias", SAME),
        op("b = SOFTMAX a", "SoftmaxOptions", beta=2.0),
        op("y = SIN b"),
    ]
    path = tflite_case(tmp_path, {"x": (2, 6, 7, 4)}, layers, **CONSTANTS)
    names = {time.op: time.name for time in times_of(read_model(path), inputs_for(path))}
    assert (names["Conv"], names["Softmax"], names["Sin"]) == ("a", "b", "y")


def test_a_boundary_whose_shape_the_file_misstates(tmp_path):
    """With its stated size, the convolution would be padded on the wrong side."""
    layers = [*ops("a = ATAN2 x x"), conv("y = CONV_2D a w bias", SAME, stride=2)]
    path = tflite_case(tmp_path, {"x": (1, None, None, 4)}, layers, declared={"a": (1, 5, 5, 4)}, **CONSTANTS)
    with dinfer.load(path, backends=["onnxruntime", "reference"], fallback=False, keep_slivers=True) as model:
        assert [ops_of(part.layers)[-1] for part in model.plan.partitions] == ["ATAN2", "CONV_2D"]
        for size in (5, 6, 5, 9):
            inputs = inputs_for(path, size)
            assert_close(model.run(inputs), own_engine(path, inputs, reference_kernels=True))
