"""What TFLite's operators do with the rows of a batch.

Hybrid kernels, which quantize their input as they run, choose a scale for each row of a matrix or each image.
"""

from dataclasses import replace

from dinfer.ir.dialects.dialect import RowIndependence
from dinfer.ir.dialects.rows import arithmetic, control, indexing, movement
from dinfer.ir.dialects.rows.arithmetic import elementwise
from dinfer.ir.dialects.rows.axes import (
    along,
    block_sizes,
    broadcasting,
    by_first_axis,
    equation,
    follow,
    mapped,
    matrix_product,
    reduced,
    windows,
)
from dinfer.ir.dialects.rows.sizes import Size, is_natural, product, quotient, unknown
from dinfer.ir.dialects.rows.trace import Site, Tracer, table
from dinfer.ir.dialects.rows.values import BY_SIZE, REGROUPS, Index, Unproven, Value, check_fixed, of_items
from dinfer.ir.dialects.tflite.windows import SAME
from dinfer.ir.graph import Graph


def _same_shape(site: Site) -> Value:
    return site.data().bare


def _select(site: Site) -> Value:
    """A vector of conditions chooses along the first axis."""
    condition, choices = site.data(), broadcasting([site.data(1), site.data(2)])
    labels = range(choices.rank)
    return mapped([(condition, labels[: condition.rank]), (choices, labels)], labels)


def _reduction(site: Site) -> Value:
    if site.layer.op_type == "REDUCE_PROD":
        return arithmetic.multiplied_out(site.value(0), site.integers(1), site.option("keep_dims"))
    return reduced(site.data(), site.integers(1), site.option("keep_dims"))


def _top_k(site: Site) -> list[Value]:
    result = along(site.data(), [-1], site.sizes(1))
    return [result, replace(result, index=Index(site.shape(0)[-1], alike=result.axis is None))]


def _windowed(site: Site, kernel: tuple[Size, ...], channels: Size) -> Value:
    sizes = []
    for size, length, side in zip(site.shape(0)[1:3], kernel, "hw", strict=True):
        span = (length - 1) * site.option(f"dilation_{side}_factor", 1) + 1
        padding = span - 1 if site.option("padding") == SAME else 0
        sizes.append(windows(size, span, site.option(f"stride_{side}"), padding))
    return by_first_axis(site.data(), [*sizes, channels])


def _transposed_convolution(site: Site) -> Value:
    data, (images, *sizes) = site.data(2), site.sizes(0)
    if images != data.dims[0]:
        raise Unproven(BY_SIZE)
    return by_first_axis(data, sizes)


def _blocks(site: Site) -> Value:
    """Each position in a block gets a copy of the whole first axis, or gives it back."""
    data, count = site.data(), product(site.integers(1))
    images, *_, channels = by_first_axis(data, data.dims[1:]).dims
    blocks, edges = site.integers(1), check_fixed(site.sizes(2))
    extra = [before + after for before, after in zip(edges[::2], edges[1::2], strict=True)]
    spatial = zip(data.dims[1 : 1 + len(blocks)], blocks, extra, strict=True)
    if site.layer.op_type == "SPACE_TO_BATCH_ND":
        sizes = [windows(size, block, block, edge) for size, block, edge in spatial]
        first, outer = images * count, data.outer * count
    else:
        sizes = [size * block - edge for size, block, edge in spatial]
        first, outer = quotient(images, count) or 0, quotient(data.outer, count) or 0
        if data.axis is None or 0 in (first, outer):
            raise Unproven(REGROUPS)
    return by_first_axis(Value((first,), 1 if data.axis is None else outer), [*sizes, channels])


def _depth_blocks(site: Site) -> Value:
    _, *sizes, depth = site.shape(0)
    sizes, depth = block_sizes(
        sizes, depth, site.option("block_size"), site.layer.op_type == "SPACE_TO_DEPTH"
    )
    return by_first_axis(site.data(), [*sizes, depth])


def _fully_connected(site: Site) -> Value:
    data, depth = site.data(), site.shape(1)[1]
    matrix = data if site.option("keep_num_dims") else movement.reshape(data, [-1, depth])
    result = matrix_product(matrix, site.data(1), flip_right=True)
    if site.has(2) and site.data(1).axis is not None:  # the bias would go by the row's place
        return broadcasting([result, site.data(2)])
    return result


def _reshape(site: Site) -> Value:
    from_operand = site.has(1) and len(site.shape(1)) == 1
    return movement.reshape(site.value(0), site.sizes(1) if from_operand else site.option("new_shape", ()))


def _broadcast_shapes(site: Site) -> Value:
    first, second = (Value(tuple(site.sizes(place))) for place in range(2))
    return of_items(broadcasting([first, second]).dims)


def _slice(site: Site) -> Value:
    value = site.value(0)
    for axis, (start, length) in enumerate(zip(site.sizes(1), site.sizes(2), strict=True)):
        value = movement.cut(value, axis, start, movement.END if length == -1 else start + length)
        if length not in (-1, value.dims[axis]):  # it does not stop at the end, unless it turns out to be -1
            value = along(value, [axis], [length if is_natural(length) else unknown()])
    return value


def _strided_slice(site: Site) -> Value:
    value, axis = site.value(0), 0
    bounds = list(zip(site.sizes(1), site.sizes(2), site.integers(3), strict=True))
    masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    for place, (start, end, step) in enumerate(bounds):
        dots, new, shrink, no_start, no_end = (site.option(f"{m}_mask") >> place & 1 for m in masks)
        if dots:
            later = sum(not site.option("new_axis_mask") >> n & 1 for n in range(place + 1, len(bounds)))
            axis = value.rank - later
        elif new:
            value, axis = movement.unsqueeze(value, [axis]), axis + 1
        elif shrink:
            value = indexing.gather(value, of_items(0 if no_start else start), axis)
        else:
            first, last = (0, movement.END) if step > 0 else (-1, -movement.END)
            end = last if no_end else start + end if site.option("offset") else end
            value, axis = movement.cut(value, axis, first if no_start else start, end, step), axis + 1
    return value


def _split_by_lengths(site: Site) -> list[Value]:
    value, lengths, (axis,) = site.value(0), site.sizes(1), site.integers(2)
    rest = value.dims[axis] - sum(lengths) - 1
    return movement.split(value, axis, [rest if length == -1 else length for length in lengths])


def _unpack(site: Site) -> list[Value]:
    return [
        indexing.gather(site.value(0), of_items(n), site.option("axis")) for n in range(site.option("num"))
    ]


def _pad(site: Site) -> Value:
    pads = site.sizes(1)
    return movement.pad(site.data(), zip(range(site.data().rank), pads[::2], pads[1::2], strict=True))


def _one_hot(site: Site) -> Value:
    axis = site.option("axis")
    return along(movement.unsqueeze(site.data(), [axis]), [axis], site.sizes(1))


def _gather(site: Site) -> Value:
    indices, batch_dims = site.value(1), site.option("batch_dims")
    batch_dims += indices.rank if batch_dims < 0 else 0
    return indexing.gather(site.value(0), indices, site.option("axis"), batch_dims)


def _segment_products(site: Site) -> Value:
    """With which converters merge the sizes of an Einsum's axes."""
    if site.value(0).items is None:
        return along(site.data(), [0], site.sizes(2))
    pairs = list(zip(site.sizes(0), site.integers(1), strict=True))
    return of_items([product(size for size, own in pairs if own == n) for n in range(site.integers(2)[0])])


def _update_slice(site: Site) -> Value:
    data, update = site.data(), site.data(1)
    if data.axis != update.axis:
        raise Unproven(indexing.OTHER_ROWS)
    if data.axis is not None and (data.width, data.outer) != (update.width, update.outer):
        raise Unproven(REGROUPS)
    return _same_shape(site)


def _reverse_sequence(site: Site) -> Value:
    labels = range(site.data().rank)
    operands = [(site.data(), labels), (site.data(1), labels[site.option("batch_dim") :][:1])]
    return mapped(operands, labels, [site.option("seq_dim")])


def _while(site: Site) -> list[Value]:
    values = control.settle(site.values(), lambda values: site.run("body_subgraph_index", values))
    control.check_condition(site.run("cond_subgraph_index", values)[0])
    return values


_RULES = table(
    {
        """ADD_N ATAN2 BITWISE_XOR CEIL COMPLEX_ABS COS ELU EXP FLOOR GELU GREATER_EQUAL HARD_SWISH IMAG
        LEAKY_RELU LESS_EQUAL LOG LOGICAL_AND LOGICAL_OR LOGISTIC NOT_EQUAL POW PRELU REAL RELU RELU6
        RELU_0_TO_1 RELU_N1_TO_1 RIGHT_SHIFT ROUND RSQRT SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE
        TANH""": elementwise(),
        **{
            op_type: lambda site, operation=operation: elementwise(
                "" if site.option("fused_activation_function") else operation
            )(site)
            for op_type, operation in {
                "ADD": "add",
                "DIV": "divide",
                "MUL": "multiply",
                "SUB": "subtract",
            }.items()
        },
        "ABS": elementwise("absolute"),
        "EQUAL": elementwise("equal"),
        "FLOOR_DIV": elementwise("floor_divide"),
        "FLOOR_MOD": elementwise("floor_remainder"),
        "GREATER": elementwise("greater"),
        "LESS": elementwise("less"),
        "LOGICAL_NOT": elementwise("not"),
        "MAXIMUM": elementwise("maximum"),
        "MINIMUM": elementwise("minimum"),
        "NEG": elementwise("negative"),
        "SELECT_V2": elementwise("where"),
        "SELECT": _select,
        "CAST": lambda site: arithmetic.cast(site, site.graph.tensors[site.layer.outputs[0]].dtype),
        "BUCKETIZE DENSIFY DEQUANTIZE FAKE_QUANT QUANTIZE ZEROS_LIKE": _same_shape,
        # Along some axes
        "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": _reduction,
        "ARG_MAX ARG_MIN": lambda site: arithmetic.position_of_extreme(
            site.data(), site.integers(1)[0], False
        ),
        "L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX SOFTMAX": equation("...C -> ...C"),
        "CUMSUM REVERSE_V2": lambda site: along(site.data(), site.integers(1)),
        "REVERSE_SEQUENCE": _reverse_sequence,
        "TOPK_V2": _top_k,
        "RFFT2D": equation("...HW -> ...YX"),
        # On images
        "CONV_2D": lambda site: _windowed(site, site.shape(1)[1:3], site.shape(1)[0]),
        "DEPTHWISE_CONV_2D": lambda site: _windowed(site, site.shape(1)[1:3], site.shape(1)[3]),
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": lambda site: _windowed(
            site, (site.option("filter_height"), site.option("filter_width")), site.shape(0)[3]
        ),
        "CONV_3D": lambda site: follow(site, "b* -> bZYXC", C=site.shape(1)[4]),
        "CONV_3D_TRANSPOSE TRANSPOSE_CONV": _transposed_convolution,
        "DEPTH_TO_SPACE SPACE_TO_DEPTH": _depth_blocks,
        "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": _blocks,
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda site: along(site.data(), [1, 2], site.sizes(1)),
        # Products
        "FULLY_CONNECTED": _fully_connected,
        "BATCH_MATMUL": lambda site: matrix_product(
            site.data(), site.data(1), site.option("adj_x"), site.option("adj_y")
        ),
        # Shapes and movement
        "SHAPE": lambda site: of_items(site.value(0).dims),
        "RANK": lambda site: of_items(site.value(0).rank),
        "BROADCAST_ARGS": _broadcast_shapes,
        "RANGE": lambda site: arithmetic.number_range(*(site.sizes(place)[0] for place in range(3))),
        "FILL": lambda site: movement.expand(site.value(1), site.sizes(0)),
        "BROADCAST_TO": lambda site: movement.expand(site.value(0), site.sizes(1)),
        "TILE": lambda site: movement.tile(site.value(0), site.sizes(1)),
        "RESHAPE": _reshape,
        "SQUEEZE": lambda site: movement.squeeze(site.value(0), site.option("squeeze_dims", ())),
        "EXPAND_DIMS": lambda site: movement.unsqueeze(site.value(0), site.integers(1)),
        "TRANSPOSE": lambda site: movement.transpose(site.value(0), site.integers(1)),
        "CONCATENATION": lambda site: movement.concatenate(site.values(), site.option("axis")),
        "PACK": lambda site: movement.stack(site.values(), site.option("axis")),
        "UNPACK": _unpack,
        "SLICE": _slice,
        "STRIDED_SLICE": _strided_slice,
        "SPLIT": lambda site: movement.split_evenly(
            site.value(1), site.integers(0)[0], len(site.layer.outputs)
        ),
        "SPLIT_V": _split_by_lengths,
        "MIRROR_PAD PAD PADV2": _pad,
        "ONE_HOT": _one_hot,
        "GATHER": _gather,
        "GATHER_ND": lambda site: indexing.gather_nd(site.value(0), site.value(1)),
        "UNSORTED_SEGMENT_PROD": _segment_products,
        "EMBEDDING_LOOKUP": lambda site: indexing.gather(site.value(1), site.value(0), 0),
        "DYNAMIC_UPDATE_SLICE": _update_slice,
        # Control flow
        "IF": lambda site: control.branch(
            site, ("then_subgraph_index", "else_subgraph_index"), site.values(1)
        ),
        "WHILE": _while,
        "STABLEHLO_COMPOSITE": lambda site: site.run("decomposition_subgraph_index", site.values()),
    }
)


def row_independence(graph: Graph) -> RowIndependence:
    return Tracer(graph, _RULES, trusts_shapes=False).judge()
