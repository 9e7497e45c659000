"""A subgraph as OpenVINO reads it, and as it compiles it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dinfer.backend import Array, BackendError, Graph, constant_value, write_model
from dinfer.errors import brief
from dinfer.ir.dialects.constants import is_plain_constant
from dinfer.ir.graph.scratch import scratch_folder
from dinfer_workers.backends.openvino.library import ov
from dinfer_workers.backends.openvino.repairs import repair
from dinfer_workers.backends.shedding import weight_bytes

_LARGE_WEIGHT_BYTES = 1 << 20
_SETTINGS = {
    # Left to itself it computes in bfloat16 or float16 where the CPU has them, and rounds to 8 bits both
    # a transformer's keys and values and whatever meets a quantized weight.
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "ENABLE_CPU_PINNING": "NO",  # every worker would pin itself to the same first cores
    "ENABLE_HYPER_THREADING": "YES",  # or it may use fewer threads than it is given
}
_NOISE = re.compile(
    r"Exception from \S+:\d+:|Check '.*?' failed at \S+:\d+:|FrontEnd API failed with \w+:|\[CPU\]"
    r"|Model wasn't fully converted. (?:Failed operations detailed log:)?|(?<=\n)\nSummary:.*"
    r"|While validating (?:ONNX )?node '.*?':\n|To facilitate the conversion of unsupported.*",
    re.DOTALL,
)


@cache
def _core() -> Any:
    return ov.Core()


def convert(graph: Graph, with_weights: bool = True) -> Any:
    """OpenVINO's model, whose inputs and outputs are the graph's and then its state's, in order.

    Large weights are not written to the file: they pass through it as inputs, and then become constants.
    Without `with_weights`, they stay inputs, after the others.
    """
    large = [name for name in graph.constants if _can_be_shared(graph, name, with_weights)]
    written = replace(
        graph,
        inputs=(*input_names(graph), *large),
        outputs=output_names(graph),
        constants={name: weight for name, weight in graph.constants.items() if name not in large},
        state=(),
        input_aliases={},
        output_aliases={},
    )
    with scratch_folder(weight_bytes(written)) as folder:
        write_model(written, path := Path(folder, f"model.{graph.dialect}"))
        model = _core().read_model(path)
    if (len(model.inputs), len(model.outputs)) != (len(written.inputs), len(written.outputs)):
        raise BackendError("OpenVINO reads it with other inputs or outputs than it has")
    parameters = model.get_parameters()[len(written.inputs) - len(large) :]
    for name, parameter in zip(large, parameters, strict=True) if with_weights else ():
        constant = ov.op.Constant(np.asarray(_Lent(constant_value(graph, name))), shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        model.remove_parameter(parameter)
    repair(model)
    return model


def input_names(graph: Graph) -> tuple[str, ...]:
    return (*graph.inputs, *(item.before for item in graph.state))


def output_names(graph: Graph) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*graph.outputs, *(item.after for item in graph.state))))


def _can_be_shared(graph: Graph, name: str, with_weights: bool) -> bool:
    """OpenVINO's readers pick other kernels for a quantized weight if they can see that it is constant."""
    if graph.constants[name].length < _LARGE_WEIGHT_BYTES or not is_plain_constant(graph, name):
        return False
    return graph.tensors[name].dtype == np.float32 or not with_weights


class _Lent:
    """A read-only array that passes for writable, as OpenVINO asks of a constant though it only reads it."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def compile_model(model: Any, threads: int) -> Any:
    settings: dict[str, Any] = {**_SETTINGS, "INFERENCE_NUM_THREADS": str(threads)}
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()) and _kernels_saturate():
        settings["LP_TRANSFORMS_MODE"] = False  # quantized layers are then computed in float32
    compiled = _core().compile_model(model, "CPU", settings)
    for meant, made in zip(model.outputs, compiled.outputs, strict=True):
        if not made.partial_shape.compatible(meant.partial_shape):
            raise RuntimeError(
                f"OpenVINO's rewrites turn a result of {meant.partial_shape} into {made.partial_shape}"
            )
    return compiled


@cache
def _kernels_saturate() -> bool:
    """Without VNNI its 8-bit kernels add neighbouring products in 16 bits, which large values overflow."""
    ops, channels = ov.opset13, 64
    image = ops.parameter([1, channels, 4, 4], np.float32)
    low, high = (ops.constant(bound, np.float32) for bound in (0, 255))
    stored = ops.constant(np.full((channels, channels, 1, 1), 127, np.int8))
    filters = ops.multiply(ops.convert(stored, np.float32), np.float32(0.5))
    quantized = ops.fake_quantize(image, low, high, low, high, 256)
    model = ov.Model([ops.convolution(quantized, filters, [1, 1], [0, 0], [0, 0], [1, 1])], [image])
    compiled = _core().compile_model(model, "CPU", {**_SETTINGS, "INFERENCE_NUM_THREADS": "1"})
    (sums,) = Executable(compiled).run([np.full((1, channels, 4, 4), 255, np.float32)])
    return not (sums == 255 * 127 * channels / 2).all()


def with_shapes(model: Any, shapes: Sequence[Sequence[int]]) -> Any:
    """A copy, which shares the weights, for inputs of these shapes."""
    model = model.clone()
    for parameter, shape in zip(model.get_parameters(), shapes, strict=True):
        parameter.set_partial_shape(ov.PartialShape(list(shape)))
    model.validate_nodes_and_infer_types()
    return model


class Executable:
    """A compiled model with its one request. Values are copied in and out of the request's own tensors."""

    def __init__(self, compiled: Any) -> None:
        request = compiled.create_infer_request()
        self._inputs = [request.get_input_tensor(index) for index in range(len(compiled.inputs))]
        self._views: list[Array] = [tensor.data for tensor in self._inputs]
        # The Python wrapper's own `infer` only sorts out arguments, and wraps the results.
        self._infer = partial(ov._pyopenvino.InferRequest.infer, request, {}, False, False)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for index, array in enumerate(inputs):
            if self._views[index].shape != array.shape:
                self._inputs[index].shape = array.shape
                self._views[index] = self._inputs[index].data
            self._views[index][...] = array
        return list(self._infer().values())


def explain(error: Exception) -> str:
    return brief(" ".join(_NOISE.sub(" ", str(error)).split()), 600)
