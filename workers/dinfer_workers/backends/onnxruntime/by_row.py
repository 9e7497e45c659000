"""Keeps a stream's tokens from depending on the streams that share its step.

MatMulNBits may have one kernel for a single row and another for several, as on AVX2. They differ in the
last bit, which grows into other tokens where the next product rounds its input to int8. So a Scan takes the
streams one by one through the layers between two attentions, whose weights stay in the CPU's cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
from onnx import numpy_helper, parser

from dinfer.backend import Graph, Layer, TensorInfo
from dinfer.ir.dialects.onnx.decoders.interface import NEW, ROWS
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer_workers.backends.onnxruntime.provider import Provider

_PRODUCT, _INT8 = "com.microsoft:MatMulNBits", 4
_ATTENTIONS = {"com.microsoft:GroupQueryAttention", "com.microsoft:MultiHeadAttention"}
# Each of these takes every token by itself. The number is that of its leading operands that are no weights.
_BY_TOKEN = {
    **dict.fromkeys((_PRODUCT, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), 1),
    **dict.fromkeys(("Cast", "Erf", "Gelu", "Relu", "Sigmoid", "Split", "Sqrt", "Tanh"), 1),
    **{f"com.microsoft:{op}": 1 for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")},
    **{f"com.microsoft:Skip{op}": 2 for op in ("LayerNormalization", "SimplifiedLayerNormalization")},
}
_BROADCASTING = {"Add", "Div", "Mul", "Pow", "Sub"}


def with_products_by_row(graph: Graph) -> Graph:
    """For a decoder's partition. The product for the logits stays whole, since nothing rounds those."""
    if not any(map(_depends_on_rows, graph.layers)):
        return graph
    hidden, names = _hidden_states(graph), UniqueNames(names_in(graph))
    layers: list[Layer] = []
    for may_scan, group in groupby(graph.layers, lambda layer: _is_among(hidden, _operands(graph, layer))):
        stretch = list(group)
        if may_scan and any(map(_depends_on_rows, stretch)):
            stretch = [_scan(graph, stretch, names)]
        layers += stretch
    return graph.with_layers(layers)


def _operands(graph: Graph, layer: Layer) -> Sequence[str]:
    """Those that have a vector for each token, if the layer takes every token by itself."""
    if layer.op_type in _BROADCASTING:
        vectors = [name for name in layer.inputs if len(graph.tensors[name].shape or ()) <= 1]
        return [name for name in layer.inputs if name not in vectors or name not in graph.constants]
    axis = layer.attributes.get("axis", 0 if layer.op_type == "Split" else -1)
    return layer.inputs[: _BY_TOKEN.get(layer.op_type, 0)] if axis == -1 else ()


def _is_among(hidden: set[str], operands: Sequence[str]) -> bool:
    return bool(operands) and hidden.issuperset(operands)


def _hidden_states(graph: Graph) -> set[str]:
    """The tensors of [rows, new tokens, width]. Few shapes are known after onnxruntime's own operators."""
    shapes = {name: info.shape or () for name, info in graph.tensors.items()}
    hidden = {name for name, shape in shapes.items() if len(shape) == 3 and shape[:2] == (ROWS, NEW)}
    hidden.update(n for x in graph.layers if x.op_type in _ATTENTIONS for n in (x.inputs[0], x.outputs[0]))

    def implied(layer: Layer) -> Iterator[str]:
        operands = _operands(graph, layer)
        if operands and layer.op_type in _BY_TOKEN and not hidden.isdisjoint((*operands, *layer.writes)):
            yield operands[0]  # which is never broadcast
        if _is_among(hidden, operands):
            yield from layer.writes

    known = 0
    while known < len(hidden):
        known = len(hidden)
        for layer in graph.layers:
            for name in implied(layer):
                hidden.add(name)
    return hidden


def _scan(graph: Graph, stretch: Sequence[Layer], names: UniqueNames) -> Layer:
    written = dict.fromkeys(name for layer in stretch for name in layer.writes)
    inputs = tuple(dict.fromkeys(n for layer in stretch for n in _operands(graph, layer) if n not in written))
    outputs = tuple(
        name for name in written if name in graph.results or set(graph.consumers.get(name, ())) - {*stretch}
    )
    rows = {name: names.claim(f"{name}/row") for name in (*inputs, *written)}

    def inside(outer: Sequence[str]) -> tuple[str, ...]:
        return tuple(rows.get(name, name) for name in outer)

    layers = tuple(
        replace(each, inputs=inside(each.inputs), outputs=inside(each.outputs)) for each in stretch
    )
    tensors = {row: TensorInfo(row, graph.tensors[name].dtype, (None, None)) for name, row in rows.items()}
    name = names.claim(f"{stretch[0].name}/by_row")
    body = Graph(graph.dialect, name, inside(inputs), inside(outputs), layers, tensors)
    weights = tuple(dict.fromkeys(name for layer in stretch for name in layer.reads if name not in rows))
    return Layer(name, "onnx.Scan", inputs, outputs, {"body": body, "num_scan_inputs": len(inputs)}, weights)


def _depends_on_rows(layer: Layer) -> bool:
    given = layer.attributes
    rounds = layer.op_type == _PRODUCT and given.get("accuracy_level") == _INT8
    return rounds and _kernels_differ(given.get("bits", 4), given["block_size"])


@cache
def _kernels_differ(bits: int, block: int) -> bool:
    rows, depth, width, random = 8, 4 * block, 32, np.random.default_rng(0)
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    probe (float[rows, {depth}] x) => (float[rows, {width}] y) {{
        y = com.microsoft.MatMulNBits
            <K = {depth}, N = {width}, bits = {bits}, block_size = {block}, accuracy_level = {_INT8}>
            (x, weights, scales)
    }}""")
    weights = random.integers(0, 256, (width, 4, block * bits // 8), np.uint8)
    for name, value in ("weights", weights), ("scales", random.random((width, 4), np.float32)):
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    session = Provider().open(model.SerializeToString(), Provider().session_options(threads=1))
    x = random.standard_normal((rows, depth), np.float32)
    singly = [session.run(None, {"x": row[None]})[0][0] for row in x]
    return not np.array_equal(session.run(None, {"x": x})[0], singly)
