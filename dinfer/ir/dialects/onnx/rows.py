"""What ONNX's own operators do with the rows of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import helper

from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.rows import arithmetic, control, indexing, movement
from dinfer.ir.dialects.rows.arithmetic import elementwise
from dinfer.ir.dialects.rows.axes import (
    along,
    block_sizes,
    broadcasting,
    by_first_axis,
    equation,
    follow,
    from_the_end,
    labels_of,
    mapped,
    matrix_product,
    reduced,
    windows,
)
from dinfer.ir.dialects.rows.sizes import Size, product, quotient, to_whole, unknown
from dinfer.ir.dialects.rows.trace import Rule, Site, table
from dinfer.ir.dialects.rows.values import (
    ACROSS_ROWS,
    BY_PLACE,
    NO_RULE,
    Index,
    Unproven,
    Value,
    check_fixed,
    known,
    of_constant,
    of_items,
    real,
)

# The operator sets in which they changed.
_SCAN_WITHOUT_BATCH, _SCALES_AFTER_REGION, _SOFTMAX_ON_ONE_AXIS, _DFT_AXIS_AS_OPERAND = 9, 11, 13, 20
_IMAGE_RANK = 4


def _opset(site: Site) -> int:
    return opsets.version(site.tracer.model)


def _integers(site: Site, name: str, place: int) -> list[int]:
    """What is an attribute in older operator sets, and an operand in later ones."""
    return site.integers(place) if site.has(place) else list(site.option(name, ()))


def _sizes(site: Site, name: str, place: int) -> list[Size]:
    return site.sizes(place) if site.has(place) else list(site.option(name, ()))


def _cast(site: Site) -> Value:
    to = site.option("to")
    return arithmetic.cast(site, helper.tensor_dtype_to_np_dtype(to) if isinstance(to, int) else None)


def _cast_like(site: Site) -> Value:
    site.value(1)  # only its type is read
    like = site.graph.tensors.get(site.layer.inputs[1])
    return arithmetic.cast(site, like.dtype if like else None)


def _dropout(site: Site) -> list[Value]:
    if site.has(2) and site.sizes(2) != [0]:
        raise Unproven("draws random numbers for the whole batch")
    return [site.data().bare] * 2


def quantization(site: Site) -> Value:
    data = site.data()
    parameters = [value.as_data() for value in site.values(1) if product(value.dims) != 1]
    if not parameters:
        return data.bare
    labels, (axis,) = range(data.rank), data.axes([site.option("axis", 1)])
    operands = [(value, labels if value.rank == data.rank else [axis]) for value in (data, *parameters)]
    return mapped(operands, labels, sizes={axis: data.dims[axis]} if site.option("block_size") else None)


def _reduction(site: Site) -> Value:
    axes: Sequence[int] = _integers(site, "axes", 1)
    if not axes and not site.option("noop_with_empty_axes"):
        axes = range(site.value(0).rank)
    if site.layer.op_type == "ReduceProd":
        return arithmetic.multiplied_out(site.value(0), axes, site.option("keepdims", 1))
    return reduced(site.data(), axes, site.option("keepdims", 1))


def softmax(site: Site, opset: int | None = None) -> Value:
    if (opset or _opset(site)) >= _SOFTMAX_ON_ONE_AXIS:
        return along(site.data(), [site.option("axis", -1)])
    return along(site.data(), range(site.data().rank)[site.option("axis", 1) :])


def layer_normalization(site: Site) -> list[Value]:
    axes = from_the_end(site.data().rank)[site.option("axis", -1) :]
    result = broadcasting([value.as_data() for value in site.values()], axes)
    return [result, *[reduced(result, axes, keep=True)] * 2]


def _batch_normalization(site: Site) -> Value:
    if site.option("training_mode") or len(site.layer.writes) > 1:
        raise Unproven(ACROSS_ROWS)
    return follow(site, "nc*,c,c,c,c -> nc*")[0]  # Keras normalizes a layer with its rows as the channels


def _loss(site: Site) -> list[Value]:
    if site.option("reduction") != b"none":
        raise Unproven(ACROSS_ROWS)
    return follow(site, "bC*,b* -> b*,bC*")


def _fourier_transform(site: Site) -> Value:
    default = -2 if _opset(site) >= _DFT_AXIS_AS_OPERAND else 1
    axis = site.integers(2)[0] if site.has(2) else site.option("axis", default)
    return along(site.data(), [axis, -1], [unknown(), unknown()])


def _top_k(site: Site) -> list[Value]:
    data, axis = site.data(), site.option("axis", -1)
    result = along(data, [axis], site.sizes(1) if site.has(1) else [site.option("k")])
    return [result, replace(result, index=Index(data.dims[axis], alike=data.axis is None))]


def _windows(site: Site, kernel: Sequence[Size]) -> list[Size]:
    sizes, count = site.shape(0)[2:], len(kernel)
    strides, dilations = (site.option(name, (1,) * count) for name in ("strides", "dilations"))
    pads, same = site.option("pads", (0,) * 2 * count), site.option("auto_pad", b"").startswith(b"SAME")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padding = [span - 1 if same else pads[n] + pads[n + count] for n, span in enumerate(spans)]
    axes = list(zip(sizes, spans, strides, padding, strict=True))
    if site.option("ceil_mode") or site.option("output_shape") or (same and max(dilations) > 1):
        return [unknown() for _ in axes]
    if site.layer.op_type != "ConvTranspose":
        return [windows(*axis) for axis in axes]
    extra = site.option("output_padding", (0,) * count)
    return [
        unknown() if same else (size - 1) * stride + span - pad + more
        for (size, span, stride, pad), more in zip(axes, extra, strict=True)
    ]


def _transposed_convolution(site: Site) -> Value:
    channels = site.shape(1)[1] * site.option("group", 1)
    return by_first_axis(site.data(), [channels, *_windows(site, site.shape(1)[2:])])


def _depth_blocks(site: Site) -> Value:
    _, depth, *sizes = site.shape(0)
    sizes, depth = block_sizes(sizes, depth, site.option("blocksize"), site.layer.op_type == "SpaceToDepth")
    return by_first_axis(site.data(), [depth, *sizes])


def convolution(weights: int) -> Callable[[Site], Value]:
    return lambda site: by_first_axis(
        site.data(), [site.shape(weights)[0], *_windows(site, site.shape(weights)[2:])]
    )


def _pool(site: Site) -> Value:
    return by_first_axis(site.data(), [site.shape(0)[1], *_windows(site, site.option("kernel_shape"))])


def _resize(site: Site) -> Value:
    data = site.data()
    axes, shape = data.axes(site.option("axes", range(data.rank))), data.dims
    if site.option("coordinate_transformation_mode") == b"tf_crop_and_resize":
        along(data, axes)  # it moves even an axis that keeps its size
    if site.option("mode", b"nearest") != b"nearest":  # a weight of 0 still lets a neighbour's NaN in
        along(data, range(data.rank >= _IMAGE_RANK, data.rank))
    if site.has(3) and (sizes := site.sizes(3)):
        if site.option("keep_aspect_ratio_policy", b"stretch") != b"stretch":
            sizes = [unknown() for _ in check_fixed(sizes)]
    else:
        place = 2 if site.layer.op_type == "Resize" and _opset(site) >= _SCALES_AFTER_REGION else 1
        scales = site.sizes(place) if site.has(place) else map(real, site.option("scales"))
        pairs = zip(axes, check_fixed(scales), strict=True)
        sizes = [
            shape[axis] * to_whole(scale) if known([to_whole(scale)]) else unknown() for axis, scale in pairs
        ]
    changes = {axis: size for axis, size in zip(axes, sizes, strict=True) if size != shape[axis]}
    return along(data, changes, changes.values())


def gemm(site: Site, right: int = 1, bias: int = 2) -> Value:
    result = matrix_product(site.data(), site.data(right), site.option("transA"), site.option("transB"))
    return broadcasting([result, site.data(bias)]) if site.has(bias) else result


def integer_product(right: int, *of_left: int) -> Rule:
    """The operands at `of_left` are the left matrix's scale and the like. The rest are the right one's."""

    def rule(site: Site) -> Value:
        for place in filter(site.has, range(1, len(site.layer.inputs))):
            owner = site.data(0 if place in of_left else right)
            if place != right and owner.axis is not None and product(site.shape(place)) != 1:
                raise Unproven(BY_PLACE)
        return matrix_product(site.data(), site.data(right))

    return rule


def _einsum(site: Site) -> Value:
    left, arrow, right = site.option("equation").decode().replace(" ", "").partition("->")
    values = [value.as_data() for value in site.values()]
    operands = [(value, labels_of(t, value.rank)) for value, t in zip(values, left.split(","), strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    dots = len({label for _, labels in operands for label in labels if isinstance(label, int)})
    return mapped(operands, labels_of(right, len(right.replace("...", "." * dots))))


def _recurrent(site: Site) -> list[Value]:
    sizes = {"D": site.shape(1)[0], "H": site.shape(2)[2]}
    if site.option("layout"):
        return follow(site, "bTI,,,,b,bDH,bDH -> bTDH,bDH,bDH", **sizes)
    return follow(site, "TbI,,,,b,DbH,DbH -> TDbH,DbH,DbH", **sizes)


def _attention(site: Site) -> list[Value]:
    query, value = site.shape(0), site.shape(2)
    mask = "bXYM"[4 - len(site.shape(3)) :] if site.has(3) else ""
    rest = f"{mask},bGPD,bGPE,b"
    if len(query) == 4:
        return follow(site, f"bHSD,bGLD,bGLE,{rest} -> bHSE,bGTD,bGTE,bHST")
    width = quotient(value[2] * site.option("q_num_heads"), site.option("kv_num_heads"))
    return follow(site, f"bSQ,bLK,bLV,{rest} -> bSW,bGTD,bGTE,bHST", W=width or unknown())


def _rotary_embedding(site: Site) -> list[Value]:
    return follow(site, "b*,,,bS -> b*" if site.has(3) else "b*,bSR,bSR -> b*")


def _shape(site: Site) -> Value:
    return of_items(site.value(0).dims[site.option("start") : site.option("end", None)])


def _reshape(site: Site) -> Value:
    data, target = site.value(0), _sizes(site, "shape", 1)
    if not site.option("allowzero"):
        target = [data.dims[axis] if size == 0 else size for axis, size in enumerate(target)]
    return movement.reshape(data, target)


def _flatten(site: Site) -> Value:
    data, axis = site.value(0), site.option("axis", 1)
    return movement.reshape(data, [product(data.dims[:axis]), product(data.dims[axis:])])


def _filled(site: Site) -> Value:
    value = site.option("value", None)
    is_number = value is not None and value.dtype.kind in "biuf"
    return movement.expand(of_constant(value.reshape(())) if is_number else Value(()), site.sizes(0))


def _slice(site: Site) -> Value:
    value, starts, ends = site.value(0), _sizes(site, "starts", 1), _sizes(site, "ends", 2)
    axes = _integers(site, "axes", 3) or range(len(starts))
    steps = _sizes(site, "steps", 4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        value = movement.cut(value, axis, start, end, step)
    return value


def _split(site: Site) -> list[Value]:
    if lengths := _sizes(site, "split", 1):
        return movement.split(site.value(0), site.option("axis"), lengths)
    return movement.split_evenly(site.value(0), site.option("axis"), len(site.layer.outputs))


def _pad(site: Site) -> Value:
    data, pads = site.data(), _sizes(site, "pads", 1)
    axes = _integers(site, "axes", 3) or range(data.rank)
    return movement.pad(data, zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True))


def _one_hot(site: Site) -> Value:
    axis = site.option("axis", -1)
    return along(movement.unsqueeze(site.data(), [axis]), [axis], [unknown()])


def _compress(site: Site) -> Value:
    if "axis" in site.layer.attributes:
        return along(site.data(), [site.option("axis")], [unknown()])
    return along(movement.reshape(site.data(), [-1]), [0], [unknown()])


def _loop(site: Site) -> list[Value]:
    for place in filter(site.has, (0, 1)):
        control.check_condition(site.value(place))
    start, scanned = site.values(2), list[Value]()

    def step(values: list[Value]) -> list[Value]:
        condition, *results = site.run("body", [of_items(unknown()), Value(()), *values])
        control.check_condition(condition)
        scanned[:] = results[len(start) :]
        return results[: len(start)]

    return [*control.settle(start, step), *(_stacked(value, 0, unknown()) for value in scanned)]


def _scan(site: Site) -> list[Value]:
    values, count, scanned = site.values(), site.option("num_scan_inputs"), list[Value]()
    if _opset(site) < _SCAN_WITHOUT_BATCH:
        raise Unproven(NO_RULE)
    start, sequences = values[:-count], values[-count:]
    axes = site.option("scan_input_axes", (0,) * count)
    slices = [
        reduced(value.as_data(), [axis], keep=False) for value, axis in zip(sequences, axes, strict=True)
    ]

    def step(state: list[Value]) -> list[Value]:
        results = site.run("body", [*state, *slices])
        scanned[:] = results[len(start) :]
        return results[: len(start)]

    final, length = control.settle(start, step), sequences[0].dims[axes[0]]
    places = site.option("scan_output_axes", (0,) * len(scanned))
    return [*final, *(_stacked(value, axis, length) for value, axis in zip(scanned, places, strict=True))]


def _stacked(value: Value, axis: int, length: Size) -> Value:
    return along(movement.unsqueeze(value.as_data(), [axis]), [axis], [length])


RULES = table(
    {
        """Acos Acosh Asin Asinh Atan Atanh And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu
        Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu
        LessOrEqual Log Log1p Mean Mish Or Pow PRelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid
        Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sum Swish Tan Tanh ThresholdedRelu
        Xor""": elementwise(),
        "Abs": elementwise("absolute"),
        "Add": elementwise("add"),
        "Div": elementwise("divide"),
        "Equal": elementwise("equal"),
        "Greater": elementwise("greater"),
        "Less": elementwise("less"),
        "Max": elementwise("maximum"),
        "Min": elementwise("minimum"),
        "Mod": lambda site: elementwise("remainder" if site.option("fmod") else "floor_remainder")(site),
        "Mul": elementwise("multiply"),
        "Neg": elementwise("negative"),
        "Not": elementwise("not"),
        "Sub": elementwise("subtract"),
        "Where": elementwise("where"),
        "Cast": _cast,
        "CastLike": _cast_like,
        "Identity": lambda site: site.value(0),
        "Dropout": _dropout,
        "DequantizeLinear QuantizeLinear": quantization,
        "DynamicQuantizeLinear": lambda site: [along(site.data(), range(site.data().rank)), *[Value(())] * 2],
        # Along some axes
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""": _reduction,
        "ArgMax ArgMin": lambda site: arithmetic.position_of_extreme(
            site.data(), site.option("axis"), site.option("keepdims", 1)
        ),
        "Hardmax LogSoftmax Softmax": softmax,
        "LpNormalization": lambda site: along(site.data(), [site.option("axis", -1)]),
        "MeanVarianceNormalization": lambda site: along(site.data(), site.option("axes", (0, 2, 3))),
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization": layer_normalization,
        "BatchNormalization": _batch_normalization,
        "CumProd CumSum": lambda site: along(site.data(), site.integers(1)),
        "TopK": _top_k,
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": _loss,
        "Compress": _compress,
        "NonZero": lambda site: Value((max(len(site.shape(0)), 1), unknown())),
        "Trilu": equation("...MN -> ...MN"),
        "Det": equation("...MN -> ..."),
        "ReverseSequence": lambda site: follow(
            site, "Tb*,b -> Tb*" if site.option("batch_axis", 1) else "b*,b -> b*"
        ),
        # On images and signals
        "Conv ConvInteger": convolution(1),
        "QLinearConv": convolution(3),
        "AveragePool LpPool MaxPool": _pool,  # not MaxPool's indices, which count through the whole batch
        "GlobalAveragePool GlobalLpPool GlobalMaxPool": lambda site: reduced(
            site.data(), range(2, site.data().rank), keep=True
        ),
        "GroupNormalization InstanceNormalization LRN": equation("b* -> b*"),
        "ConvTranspose": _transposed_convolution,
        "DepthToSpace SpaceToDepth": _depth_blocks,
        "Resize Upsample": _resize,
        "GridSample": lambda site: follow(
            site, "bCHW,bYXN -> bCYX" if site.data().rank == _IMAGE_RANK else "bCDHW,bZYXN -> bCZYX"
        ),
        "DFT": _fourier_transform,
        "DeformConv": equation("bCHW,,bOYX,,bPYX -> bMYX"),
        "STFT": equation("b* -> bFNC"),
        # Products
        "MatMul": lambda site: matrix_product(site.data(), site.data(1)),
        "MatMulInteger": integer_product(1, 2),
        "QLinearMatMul": integer_product(3, 1, 2, 6, 7),
        "Gemm": gemm,
        "Einsum": _einsum,
        "GRU LSTM RNN": _recurrent,
        "Attention": _attention,
        "RotaryEmbedding": _rotary_embedding,
        "StringNormalizer": lambda site: follow(site, "T -> L" if site.option("stopwords") else "b -> b"),
        "TfIdfVectorizer": equation("bT -> bF"),
        # Shapes and movement
        "Shape": _shape,
        "Size": lambda site: of_items(product(site.value(0).dims)),
        "Range": lambda site: arithmetic.number_range(*(site.sizes(place)[0] for place in range(3))),
        "ConstantOfShape": _filled,
        "Expand": lambda site: movement.expand(site.value(0), site.sizes(1)),
        "Tile": lambda site: movement.tile(site.value(0), site.sizes(1)),
        "Reshape": _reshape,
        "Flatten": _flatten,
        "Squeeze": lambda site: movement.squeeze(site.value(0), _integers(site, "axes", 1)),
        "Unsqueeze": lambda site: movement.unsqueeze(site.value(0), _integers(site, "axes", 1)),
        "Transpose": lambda site: movement.transpose(
            site.value(0), site.option("perm", range(site.value(0).rank)[::-1])
        ),
        "Concat": lambda site: movement.concatenate(site.values(), site.option("axis", 1)),
        "Slice": _slice,
        "Split": _split,
        "Pad": _pad,
        "OneHot": _one_hot,
        "Gather": lambda site: indexing.gather(site.value(0), site.value(1), site.option("axis")),
        "GatherND": lambda site: indexing.gather_nd(site.value(0), site.value(1), site.option("batch_dims")),
        "GatherElements": lambda site: indexing.at_elements(site.data(), site.data(1), site.option("axis")),
        "Scatter ScatterElements": lambda site: indexing.at_elements(
            site.data(), site.data(1), site.option("axis"), site.data(2)
        ),
        "ScatterND": lambda site: indexing.scatter_nd(*site.values()),
        # Control flow
        "If": lambda site: control.branch(site, ("then_branch", "else_branch"), []),
        "Loop": _loop,
        "Scan": _scan,
    }
)
