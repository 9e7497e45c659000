"""What onnxruntime knows of a tensor inside a whole model, and has to be told where one is cut."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dinfer.ir.graph import BOUNDARY_INPUTS, Array, Graph, Layer, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames, names_in

_SCALES, _SIZES = 2, 3  # the places of Resize's operands


def refitted(subgraph: Graph, inputs: Mapping[str, Array]) -> Graph | None:
    """The subgraph with the ranks of these boundary tensors, if it lacks one or states a wrong size.

    onnxruntime enforces an input's sizes, though its own kernels do not always give the inferred ones. And
    only it knows the ranks that follow its own operators.
    """
    ranked = {
        name: replace(info, shape=(None,) * inputs[name].ndim)
        for name in subgraph.details.get(BOUNDARY_INPUTS, ())
        if name in inputs
        and ((info := subgraph.tensors[name]).shape is None or not info.admits(inputs[name].shape))
    }
    if not ranked:
        return None
    inner = {name: replace(subgraph.tensors[name], shape=None) for name in subgraph.producers}
    return replace(subgraph, tensors={**subgraph.tensors, **inner, **ranked})


def with_counted_sizes(graph: Graph) -> Graph:
    """onnxruntime refuses a Resize unless it can infer the number of sizes. Adding zeros shows that."""
    uncounted = {layer for layer in graph.layers if _has_uncounted_sizes(graph, layer)}
    if not uncounted:
        return graph
    names, tensors, constants = UniqueNames(names_in(graph)), dict(graph.tensors), dict(graph.constants)

    def store(name: str, value: Array) -> str:
        name = names.claim(name)
        tensors[name], constants[name] = TensorInfo(name, value.dtype, value.shape), Weight.of(value)
        return name

    def counted(resize: Layer) -> Iterator[Layer]:
        sizes, added = resize.inputs[_SIZES], []

        def add(op_type: str, *operands: str) -> str:
            name = names.claim(f"{sizes}/{op_type}")
            tensors[name] = TensorInfo(name, np.dtype(np.int64))
            added.append(Layer(name, f"onnx.{op_type}", operands, (name,)))
            return name

        if axes := resize.attributes.get("axes"):
            zeros = store(f"{sizes}/zeros", np.zeros(len(axes), np.int64))
        else:
            zeros = add("Mul", add("Shape", resize.inputs[0]), store(f"{sizes}/zero", np.zeros((), np.int64)))
        flat = add("Reshape", sizes, store(f"{sizes}/flat", np.array([-1], np.int64)))
        last = replace(resize, inputs=(*resize.inputs[:_SIZES], add("Add", flat, zeros)))
        yield from (*added, last)

    layers = tuple(new for x in graph.layers for new in (counted(x) if x in uncounted else [x]))
    return replace(graph, layers=layers, tensors=tensors, constants=constants)


def _has_uncounted_sizes(graph: Graph, layer: Layer) -> bool:
    if layer.op != "onnx.Resize" or not any(layer.inputs[_SIZES:]):
        return False
    scales = layer.inputs[_SCALES]
    has_scales = bool(scales) and graph.tensors[scales].static_shape != (0,)
    return not has_scales and graph.tensors[layer.inputs[_SIZES]].static_shape is None
