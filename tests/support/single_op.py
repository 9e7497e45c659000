"""TFLite models of one operator, made up on the spot, to compare a backend with LiteRT."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from dinfer.ir.dialects.tflite.tensors import initial_value
from dinfer.ir.graph import STRING, Graph, Layer, Quantization, State, TensorInfo, Weight
from tests.support.engines import assert_close, invoke, litert_interpreter


@dataclass(frozen=True)
class Tensor:
    """An operand or a result. Of a result's value, only the type matters: both sides work out its shape."""

    value: np.ndarray
    quantization: Quantization | None = None
    is_constant: bool = False
    is_variable: bool = False

    def as_constant(self, is_constant=True):
        return replace(self, is_constant=is_constant)

    def as_variable(self):
        """State that the layer updates in place. It starts at zero, whatever the value."""
        return replace(self, is_variable=True)

    def alike(self):
        """A result with this tensor's type and quantization."""
        return Tensor(np.empty((), self.value.dtype), self.quantization)


def quantization(scale, zero=0, axis=None):
    """With several scales, one per index along `axis`."""
    if scale is None:
        return None
    scales = tuple(np.atleast_1d(np.float32(scale)).tolist())
    return Quantization(scales, (int(zero),) * len(scales), axis)


def random(rng, shape, dtype="float32", scale=None, zero=0, axis=None):
    """8- and 16-bit integers cover their whole range. Wider ones stay small, so that nothing overflows."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return Tensor(np.asarray(rng.normal(0, 2, shape), dtype))
    if dtype.kind == "b":
        return Tensor(np.asarray(rng.random(shape) < 0.5))
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (-3000, 3000)
    return Tensor(np.asarray(rng.integers(low, high + 1, shape), dtype), quantization(scale, zero, axis))


def constant(value, dtype="int32"):
    return Tensor(np.asarray(value, dtype), is_constant=True)


def result(dtype="float32", scale=None, zero=0, axis=None, shape=()):
    is_integer = np.dtype(dtype).kind in "iu"
    return Tensor(np.empty(shape, dtype), quantization(scale, zero, axis) if is_integer else None)


def weight(value):
    """A constant as a TFLite file stores it."""
    if value.dtype != STRING:
        return Weight.of(value)
    offsets = np.cumsum([4 * (value.size + 2), *map(len, value.flat)])
    return Weight.of(np.array([value.size, *offsets], np.int32).tobytes() + b"".join(value.flat))


def run_both(backend, graph, requests):
    """For each request of one sequence, the backend's outputs and those of LiteRT's reference kernels."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.tflite"
        get_dialect("tflite").write(graph, path)
        interpreter = litert_interpreter(path, reference_kernels=True)
        expected = [invoke(interpreter, feeds.values()) for feeds in requests]
        graph = read_model(path)
        assert backend.support(graph) == {}
        workload, state = backend.compile(graph), {}
        actual = [list(workload.run(feeds, state=state).values()) for feeds in requests]
    return list(zip(actual, expected, strict=True))


def check_sequence(backend, graph, requests):
    """Integers must be equal, and floats equal up to rounding."""
    for actual, expected in run_both(backend, graph, requests):
        assert_close(actual, expected, share_of_peak=1e-5)


class SingleOp:
    """`table` names the options' table in the schema, and `options` are its fields. None omits an operand."""

    def __init__(self, op, operands, results, table=None, **options):
        results = results if isinstance(results, list) else [results]
        inputs = {f"in{place}": tensor for place, tensor in enumerate(operands) if tensor}
        outputs = {f"out{place}": tensor for place, tensor in enumerate(results)}
        names = tuple(f"in{place}" if tensor else "" for place, tensor in enumerate(operands))
        details = {"options": table} if table else {}
        self.feeds = {name: t.value for name, t in inputs.items() if not (t.is_constant or t.is_variable)}
        self.graph = Graph(
            dialect="tflite",
            name=op,
            inputs=tuple(self.feeds),
            outputs=tuple(outputs),
            layers=(Layer("layer", f"tflite.{op}", names, tuple(outputs), options, details=details),),
            tensors={
                name: TensorInfo(name, tensor.value.dtype, tensor.value.shape, tensor.quantization)
                for name, tensor in (inputs | outputs).items()
            },
            constants={name: weight(tensor.value) for name, tensor in inputs.items() if tensor.is_constant},
        )
        variables = [self.graph.tensors[name] for name, tensor in inputs.items() if tensor.is_variable]
        self.graph = replace(
            self.graph, state=tuple(State(v.name, v.name, initial_value(v)) for v in variables)
        )

    def with_details(self, **details):
        """Such as the operator's `version`."""
        (layer,) = self.graph.layers
        self.graph = replace(self.graph, layers=(replace(layer, details=layer.details | details),))
        return self

    def check(self, backend):
        """The backend gives what LiteRT's reference kernels do: integers exactly, floats up to rounding."""
        check_sequence(backend, self.graph, [self.feeds])

    def run(self, backend):
        """The backend's outputs, for cases where LiteRT is no guide."""
        return list(backend.compile(self.graph).run(self.feeds).values())

    def refusal(self, backend):
        return backend.support(self.graph)["layer"]
