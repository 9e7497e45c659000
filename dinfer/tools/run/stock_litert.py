"""LiteRT's interpreter on a file as it is, with nothing of dinfer's between."""

from typing import Any

import numpy as np

from dinfer.errors import BackendError, brief
from dinfer.ir.graph import Graph, Weight
from dinfer.ir.graph.scratch import scratch_file
from dinfer.tools.run.iterations import Tensors


def run_stock(graph: Graph, inputs: Tensors) -> Tensors:
    """`graph` is the file's first subgraph or one of its signatures. A new interpreter has fresh state."""
    from ai_edge_litert.interpreter import Interpreter

    file = graph.file
    assert file is not None
    try:
        with scratch_file(file.size) as copy:  # the user's own may have changed since it was read
            Weight(file, 0, file.size).write_to(copy)
            copy.flush()
            interpreter = Interpreter(f"/dev/fd/{copy.fileno()}", num_threads=1)
        if len(interpreter.get_signature_list()) > 1:
            return _run_signature(interpreter, graph, inputs)
        return _run_first_subgraph(interpreter, graph, inputs)
    except (OSError, RuntimeError, ValueError) as error:
        problem = brief(error, 400)
        raise BackendError(f"LiteRT's interpreter cannot run {file.name} for -A: {problem}") from error


def _run_signature(interpreter: Any, graph: Graph, inputs: Tensors) -> Tensors:
    run = interpreter.get_signature_runner(graph.details["signature"])
    outputs = run(**{alias: inputs[name] for alias, name in graph.input_aliases.items()})
    return {name: np.asarray(outputs[alias]) for alias, name in graph.output_aliases.items()}


def _run_first_subgraph(interpreter: Any, graph: Graph, inputs: Tensors) -> Tensors:
    feeds = list(zip(interpreter.get_input_details(), (inputs[name] for name in graph.inputs), strict=True))
    for detail, array in feeds:
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in feeds:
        if array.size:
            interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return {
        name: np.asarray(interpreter.get_tensor(detail["index"]))
        if all(detail["shape"])
        else np.empty(detail["shape"], detail["dtype"])  # LiteRT hands out no empty tensor
        for name, detail in zip(graph.outputs, interpreter.get_output_details(), strict=True)
    }
