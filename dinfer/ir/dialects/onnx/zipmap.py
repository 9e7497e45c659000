"""Converters of classical classifiers end a model with ZipMap, which makes a dict of each row of scores."""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.dialect import Classes
from dinfer.ir.graph import Graph, Layer, TensorInfo


def scores_as_tensors(graph: Graph) -> tuple[Graph, Classes]:
    layers, infos, classes = list(graph.layers), dict(graph.tensors), {}
    for output in graph.outputs:
        layer = graph.producers.get(output)
        if layer is None or output in graph.consumers or not (names := _classes(layer)):
            continue
        rows = (infos[layer.inputs[0]].shape or (None, None))[:-1]
        infos[output] = TensorInfo(output, np.dtype(np.float32), (*rows, len(names)))
        layers[graph.positions[layer]] = Layer(layer.name, "onnx.Identity", layer.inputs, layer.outputs)
        classes[output] = names
    return (replace(graph, layers=tuple(layers), tensors=infos) if classes else graph), classes


def _classes(layer: Layer) -> tuple[str, ...]:
    if layer.op != "onnx.ai.onnx.ml:ZipMap":
        return ()
    if names := layer.attributes.get("classlabels_strings"):
        return tuple(name.decode(errors="backslashreplace") for name in names)
    return tuple(map(str, layer.attributes.get("classlabels_int64s", ())))
