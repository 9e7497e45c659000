"""What each layer of a model computes."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dinfer.ir.graph import Array, Graph
from dinfer.ir.tensorfiles import dequantize
from dinfer.ir.tensorfiles.json_files import as_json
from dinfer.tools.run.iterations import Tensors


def with_every_output(graph: Graph) -> Graph:
    """Values that are not tensors, or whose type only an engine knows, stay inside."""
    computed = (name for layer in graph.layers for name in layer.writes if graph.tensors[name].can_cross)
    return replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *computed])))


def layer_lines(graph: Graph, tensors: Tensors, input_set: int, real: bool) -> Iterator[str]:
    """A line of JSON for each output of each layer. Its keys begin as those that Arm NN prints."""
    for layer in graph.layers:
        for slot, name in enumerate(layer.outputs):
            if name in tensors:
                array = dequantize(tensors[name], graph.tensors[name]) if real else tensors[name]
                described = as_json(name, array)
                low, high = as_json(name, _extremes(array))["data"] or (None, None)
                yield json.dumps(
                    {"layerName": layer.name, "outputSlot": slot, "shape": described["shape"]}
                    | {"min": low, "max": high, "op": layer.op, "tensor": name, "inputSet": input_set}
                    | {"datatype": described["datatype"], "data": described["data"]}
                )


def _extremes(array: Array) -> Array:
    """NaN if there is one, since that is what a reader is looking for."""
    return np.array([array.min(), array.max()] if array.size and array.dtype.kind not in "Oc" else [])
