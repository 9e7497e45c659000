"""OpenVINO holds int64 in 32 bits. A larger value is the backend's failure, so that another takes over."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dinfer.backend import BackendError, Graph, Layer, Workload
from dinfer_workers.backends.checks import IS_CHECK, CheckedWorkload, Emitter, with_checks

# Each is computed once more in float32, under this name. The bound leaves room for the rounding of that.
_REPEATED = {
    **{f"onnx.{name}": name for name in "Abs Add CumSum Einsum MatMul Mul Neg Sub".split()},
    **{f"tflite.{name.upper()}": name for name in "Abs Add Mul Neg Sub".split()},
}
_CASTS = ("onnx.Cast", "onnx.CastLike", "tflite.CAST")
_BOUND = 0.999 * 2**31


def with_checked_overflow(graph: Graph, compile_graph: Callable[[Graph], Workload]) -> Workload:
    checked, counts = with_checks(graph, _check)
    workload = compile_graph(checked)
    errors = {count: partial(too_large, layer.name) for count, layer in counts.items()}
    return CheckedWorkload(workload, errors) if errors else workload


def too_large(name: str) -> BackendError:
    return BackendError(f"OpenVINO holds int64 in 32 bits, and {name!r} has a larger value")


def _check(emitter: Emitter, layer: Layer) -> Layer:
    tensors = emitter.visible.tensors
    is_wide = any(tensors[name].dtype == np.int64 and name in emitter.varying for name in layer.writes)
    if not is_wide or IS_CHECK in layer.details:
        return layer
    if layer.op in _REPEATED:
        values = 1 if layer.op_type == "CumSum" else len(layer.inputs)  # the rest is an axis
        operands = (*(emitter.cast(x, np.float32) for x in layer.inputs[:values]), *layer.inputs[values:])
        estimate = emitter.op(_REPEATED[layer.op], *operands, **layer.attributes)
    elif layer.op in _CASTS and str(tensors[layer.inputs[0]].dtype).startswith("float"):
        estimate = emitter.cast(layer.inputs[0], np.float32)
    else:
        return layer
    low, high = (emitter.constant(bound, np.float32) for bound in (-_BOUND, _BOUND))
    emitter.require(emitter.between(low, estimate, high))
    return layer
