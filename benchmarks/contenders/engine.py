"""A model on its format's engine, with the settings that `dinfer serve` gives it: one thread an instance.

The peers' environments import this too, so it needs only NumPy and the engines.
"""

import os
from collections.abc import Callable, Mapping

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Tensors = Mapping[str, np.ndarray]
Engine = Callable[[Tensors], Tensors]


def open_engine(path: str) -> Engine:
    return _onnxruntime(path) if path.endswith(".onnx") else open_litert(path)


def _onnxruntime(path: str) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def open_litert(path: str, reference_kernels: bool = False) -> Engine:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference_kernels else OpResolverType.AUTO
    interpreter = Interpreter(path, num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    feeds = [(detail["name"], detail["index"]) for detail in interpreter.get_input_details()]
    results = [(detail["name"], detail["index"]) for detail in interpreter.get_output_details()]

    def run(inputs: Tensors) -> Tensors:
        for name, index in feeds:
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in results}

    return run
