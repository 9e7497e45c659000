"""The judges: onnxruntime and LiteRT, given a file as it is."""

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def onnxruntime_session(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 kernels saturate on AVX2
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def litert_interpreter(path, reference_kernels=False, threads=1):
    resolver = OpResolverType.BUILTIN_REF if reference_kernels else OpResolverType.AUTO
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, arrays):
    """One run on the inputs in the file's order, which leaves the interpreter's state as it falls."""
    details, arrays = interpreter.get_input_details(), list(arrays)
    resized = [(d, a) for d, a in zip(details, arrays, strict=True) if tuple(d["shape"]) != a.shape]
    for detail, array in resized:
        interpreter.resize_tensor_input(detail["index"], array.shape)
    if resized:
        interpreter.allocate_tensors()
    for detail, array in zip(details, arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def own_engine(path, inputs, reference_kernels=False):
    """The outputs, in the file's order, that the format's own engine gives from fresh state."""
    if str(path).endswith(".onnx"):
        return onnxruntime_session(path).run(None, inputs)
    return invoke(litert_interpreter(path, reference_kernels), inputs.values())


def assert_identical(actual, expected):
    assert_close(actual, expected, share_of_peak=0, floor=0)


def assert_close(actual, expected, share_of_peak=1e-4, floor=1e-6):
    """Floats within a share of each output's peak, the rest equal. `actual` is a list, or a dict in order."""
    actual = list(actual.values()) if isinstance(actual, dict) else actual
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f" and want.size:
            peak = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=share_of_peak * float(peak) + floor)
        else:
            np.testing.assert_array_equal(got, want)
