"""Types and shapes, from ONNX's own inference."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from dinfer.errors import ModelError, brief
from dinfer.ir.dialects.onnx import facts, tensors
from dinfer.ir.dialects.onnx.disputed import has_disputed_size
from dinfer.ir.dialects.onnx.writer import split_op, to_model, to_node
from dinfer.ir.graph import Array, Dim, Graph, Layer, Shape, State, TensorInfo

# The size assumed for a free dimension when none is given: the first is taken to be the batch.
TYPICAL_BATCH, TYPICAL_LENGTH = 1, 128
_MOST_SHAPE_ELEMENTS = 16


def infer(graph: Graph) -> Graph:
    model = to_model(graph, lambda _name, _weight: ("#", 0))
    for output in model.graph.output:
        if output.name in graph.producers and output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")  # a declared shape may be stale
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, tensors.to_element_type(graph.tensors[name].dtype), None)
        for name in graph.producers
        if graph.tensors[name].dtype is not None and name not in graph.results
    )
    try:
        inferred = shape_inference.infer_shapes(model, check_type=True).graph
        if _hide_disputed_sizes(graph, model, inferred):
            inferred = shape_inference.infer_shapes(model).graph
    except shape_inference.InferenceError as error:
        raise ModelError(brief(error, 400)) from error

    given = (*graph.inputs, *(state.before for state in graph.state))
    named_dims = {dim for name in given for dim in graph.tensors[name].shape or ()}
    infos = dict(graph.tensors)
    for value in (*inferred.value_info, *inferred.output):
        if value.name not in graph.producers:
            continue
        info = tensors.read_type(value.name, value.type)
        if info.shape is not None:  # less the names that inference made up
            shape = tuple(dim if isinstance(dim, int) or dim in named_dims else None for dim in info.shape)
            info = replace(info, shape=shape)
        # What the file declares of an output only describes it, so long as no layer relies on it.
        only_output = value.name in graph.results and value.name not in graph.consumers
        infos[value.name] = _fill_gaps(info, infos[value.name]) if only_output else info
    return replace(graph, tensors=infos)


def _hide_disputed_sizes(graph: Graph, model: onnx.ModelProto, inferred: onnx.GraphProto) -> bool:
    """Puts an unknown operator with only a rank in place of each, so that no wrong size spreads."""
    disputed: set[str] = set()
    for layer, node in zip(graph.layers, model.graph.node, strict=True):
        if has_disputed_size(graph, layer):
            disputed.update(layer.writes)
            node.op_type = "Disputed"
    found = {
        value.name: value for value in (*inferred.value_info, *inferred.output) if value.name in disputed
    }
    for value in found.values():
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    for name, value in found.items():
        (declared[name] if name in declared else model.graph.value_info.add()).CopyFrom(value)
    return bool(disputed)


def _fill_gaps(inferred: TensorInfo, declared: TensorInfo) -> TensorInfo:
    if inferred.shape is None:
        return replace(inferred, shape=declared.shape)
    if declared.shape is None or len(declared.shape) != len(inferred.shape):
        return inferred
    pairs = zip(inferred.shape, declared.shape, strict=True)
    return replace(inferred, shape=tuple(other if dim is None else dim for dim, other in pairs))


def typical_shapes(graph: Graph, inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
    """Infers layer by layer from concrete inputs, computing the shape arithmetic that feeds a Reshape."""
    estimate = _Estimate(graph)
    sizes: dict[Dim, int] = {}
    for name, shape in inputs.items():
        sizes.update(zip(graph.tensors[name].shape or (), shape, strict=False))
    sizes.pop(None, None)
    for name in graph.inputs:
        estimate.shapes[name] = inputs.get(name) or tuple(
            dim if isinstance(dim, int) else sizes.get(dim, TYPICAL_LENGTH if axis else TYPICAL_BATCH)
            for axis, dim in enumerate(graph.tensors[name].shape or ())
        )
    for state in graph.state:
        estimate.shapes[state.before] = inputs.get(state.before) or _typical_state(graph, state, sizes)
    for layer in graph.layers:
        estimate.add(layer)
    return estimate.shapes


def _typical_state(graph: Graph, state: State, sizes: Mapping[Dim, int]) -> Shape:
    """A free size that starts at 0 or 1 is taken to grow, unless it is the batch's."""
    first = graph.initial_info(state).static_shape or ()
    return tuple(
        size
        if isinstance(dim, int) or size > 1
        else sizes.get(dim, TYPICAL_LENGTH if axis else TYPICAL_BATCH)
        for axis, (dim, size) in enumerate(
            zip(graph.tensors[state.before].shape or first, first, strict=True)
        )
    )


class _Estimate:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._opsets = dict(graph.details["opsets"])
        self._imports = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        self._dynamic = any(info.static_shape is None for info in graph.tensors.values())
        self.shapes = {name: graph.tensors[name].static_shape or () for name in graph.constants}
        self._values: dict[str, Array] = {
            name: tensors.decode(graph.tensors[name], weight)
            for name, weight in graph.constants.items()
            if self._dynamic and self._is_shape_sized(name)
        }

    def add(self, layer: Layer) -> None:
        infos = {name: self._graph.tensors[name] for name in layer.writes}
        if any(info.static_shape is None for info in infos.values()):
            with contextlib.suppress(Exception):  # an unknown operator, or typical sizes that do not fit
                infos.update(self._infer(layer))
        variables = [self.shapes[name] for name in layer.reads if name not in self._graph.constants]
        for name, info in infos.items():
            if info.shape is None:  # most layers keep the size of their data
                self.shapes[name] = max(variables, key=math.prod, default=())
            else:
                self.shapes[name] = tuple(dim if isinstance(dim, int) else 1 for dim in info.shape)
        if self._dynamic and not layer.bodies and all(map(self._is_shape_sized, layer.writes)):
            with contextlib.suppress(Exception):
                self._values.update(self._evaluate(layer))

    def _is_shape_sized(self, name: str) -> bool:
        return math.prod(self.shapes[name]) <= _MOST_SHAPE_ELEMENTS

    def _infer(self, layer: Layer) -> dict[str, TensorInfo]:
        domain, op_type = split_op(layer)
        if domain and (shape := facts.extension_shape(layer, [self.shapes.get(n, ()) for n in layer.inputs])):
            return {layer.outputs[0]: TensorInfo(layer.outputs[0], shape=shape)}
        found = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, self._opsets[domain], domain),
            to_node(layer),
            {
                name: tensors.write_type(replace(self._graph.tensors[name], shape=self.shapes[name])).type
                for name in layer.reads
            },
            {n: numpy_helper.from_array(self._values[n], n) for n in layer.reads if n in self._values},
            opset_imports=self._imports,
        )
        return {name: tensors.read_type(name, proto) for name, proto in found.items()}

    def _evaluate(self, layer: Layer) -> dict[str, Array]:
        if layer.op_type in facts.SHAPE_READERS:
            feeds = {name: np.broadcast_to(False, self.shapes[name]) for name in layer.reads}
        elif layer.op_type in facts.SHAPE_ARITHMETIC and all(name in self._values for name in layer.reads):
            feeds = {name: self._values[name] for name in layer.reads}
        else:
            return {}
        from onnx.reference import ReferenceEvaluator  # slow to import, and only dynamic models need it

        proto = helper.make_graph([to_node(layer)], "shape", [], [])
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets=self._opsets).run(list(layer.writes), feeds)
        return dict(zip(layer.writes, map(np.asarray, results), strict=True))
