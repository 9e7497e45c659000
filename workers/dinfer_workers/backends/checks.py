"""Checks that run inside an engine, for faults in values that it would pass over in silence.

A check is a few more layers, which count the faulty elements. The count leaves the subgraph as one more
output, also from inside a body, and the workload raises an error if it is not zero.
"""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from dinfer.backend import Array, Graph, Layer, LayerTime, TensorInfo, Workload
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import Weight
from dinfer.ir.graph.names import UniqueNames, names_in

IS_CHECK = "is_check"
"""In the `details` of the layers that a check adds."""

Check: TypeAlias = Callable[["Emitter", Layer], Layer]
"""Emits what a layer needs before it, and gives the layer that is to run in its place."""

_SHAPE_READERS = {"onnx.Shape", "onnx.Size", "tflite.RANK", "tflite.SHAPE"}
_BRANCHES = {"onnx.If", "tflite.IF"}
# The option that holds the body. Then, where the first carried value stands among the layer's inputs and
# the body's, and among the body's outputs.
_LOOPS = {
    "onnx.Loop": ("body", 2, 1),
    "onnx.Scan": ("body", 0, 0),
    "tflite.WHILE": ("body_subgraph_index", 0, 0),
}
_TFLITE_FORMS = {
    "Add": ("ADD", "AddOptions"),
    "And": ("LOGICAL_AND", ""),
    "Gather": ("GATHER", "GatherOptions"),
    "Mul": ("MUL", "MulOptions"),
    "Not": ("LOGICAL_NOT", ""),
    "Shape": ("SHAPE", "ShapeOptions"),
    "Sub": ("SUB", "SubOptions"),
    "Sum": ("SUM", "ReducerOptions"),
}


def dependent_on_values(graph: Graph, outer: Collection[str] = ()) -> set[str]:
    """The tensors that the inputs' shapes do not settle. `outer` are those of the graphs around a body."""
    found = {*outer, *graph.inputs, *(item.before for item in graph.state)}
    for layer in graph.layers:
        is_opaque = layer.bodies or not layer.reads
        if is_opaque or (layer.op not in _SHAPE_READERS and not found.isdisjoint(layer.reads)):
            found.update(layer.writes)
    return found


def checkable_bodies(layer: Layer) -> Sequence[Graph]:
    """Those from which a count can be carried out."""
    if layer.op in _LOOPS:
        return [layer.attributes[_LOOPS[layer.op][0]]]
    return layer.bodies if layer.op in _BRANCHES else ()


def with_checks(graph: Graph, check: Check) -> tuple[Graph, dict[str, Layer]]:
    """The graph with an output for each count, and the layer that each of those is about."""
    emitter = Emitter(graph, UniqueNames(names_in(graph)))
    counts = emitter.check_layers(check)
    return (emitter.finish(outputs=(*graph.outputs, *counts)) if counts else graph), counts


class Emitter:
    """Rebuilds a graph or a body. It takes ONNX's names for operators in either dialect."""

    def __init__(self, graph: Graph, names: UniqueNames, outer: "Emitter | None" = None) -> None:
        self._graph, self._names = graph, names
        self._layers: list[Layer] = []
        self._counts: list[str] = []
        self._origins: tuple[str, ...] = ()
        self._tensors, self._constants = dict(graph.tensors), dict(graph.constants)
        if graph.dialect != "onnx":  # whose bodies alone can capture
            outer = None
        around = outer.visible if outer else graph
        self.visible: Graph = replace(
            graph,
            tensors=ChainMap(self._tensors, dict(around.tensors)),
            constants=ChainMap(self._constants, dict(around.constants)),
            details=around.details,
        )
        self.varying: set[str] = dependent_on_values(graph, outer.varying if outer else ())

    def constant(self, value: Any, dtype: Any) -> str:
        array = np.asarray(value, dtype)
        self._constants[name := self._declare(dtype, array.shape)] = Weight.of(array)
        return name

    def op(self, op_type: str, *inputs: str, dtype: Any = None, **options: Any) -> str:
        """The result's type is the first operand's, unless it is given."""
        result = self._declare(self.visible.tensors[inputs[0]].dtype if dtype is None else dtype)
        details: dict[str, Any] = {IS_CHECK: True}
        if self._graph.dialect == "tflite":
            op_type, details["options"] = _TFLITE_FORMS.get(op_type, (op_type.upper(), ""))
        op = f"{self._graph.dialect}.{op_type}"
        self._layers.append(Layer(result, op, inputs, (result,), options, (), details, origins=self._origins))
        return result

    def cast(self, name: str, dtype: Any) -> str:
        options = {"to": np_dtype_to_tensor_dtype(np.dtype(dtype))} if self._graph.dialect == "onnx" else {}
        return self.op("Cast", name, dtype=dtype, **options)

    def shape(self, name: str) -> str:
        options = {"out_type": schema.TensorType.INT64} if self._graph.dialect == "tflite" else {}
        return self.op("Shape", name, dtype=np.int64, **options)

    def between(self, low: str, values: str, high: str) -> str:
        """Both bounds are excluded."""
        if self.visible.details.get("opsets", {}).get("", 9) < 9:  # which compares only floats
            low, values, high = (self.cast(name, np.float64) for name in (low, values, high))
        return self.op(
            "And", self.op("Less", low, values, dtype=bool), self.op("Less", values, high, dtype=bool)
        )

    def require(self, condition: str) -> None:
        """Each element that is false counts against the current layer."""
        faults = self.op(
            "Reshape", self.cast(self.op("Not", condition), np.float32), self.constant([-1], np.int64)
        )
        if self._graph.dialect == "onnx":
            count = self.op("ReduceSum", faults, keepdims=1)
        else:
            count = self.op("Sum", faults, self.constant([0], np.int32), keep_dims=True)
        self._counts.append(count)

    def check_layers(self, check: Check) -> dict[str, Layer]:
        counts = {}
        for layer in self._graph.layers:
            self._counts, self._origins = [], layer.origins
            checked = self._check_bodies(layer, check) if layer.bodies else check(self, layer)
            self._layers.append(checked)
            if self._counts:
                counts[self._total(self._counts)] = layer
        return counts

    def finish(self, **ends: Any) -> Graph:
        graph = replace(self._graph, **ends)
        return replace(graph, layers=tuple(self._layers), tensors=self._tensors, constants=self._constants)

    def _check_bodies(self, layer: Layer, check: Check) -> Layer:
        emitters = {body: Emitter(body, self._names, self) for body in checkable_bodies(layer)}
        counts = {body: list(emitter.check_layers(check)) for body, emitter in emitters.items()}
        if not any(counts.values()):
            return layer
        bodies, inputs = {}, layer.inputs
        if layer.op in _BRANCHES:
            for body, emitter in emitters.items():
                total = emitter._total(counts[body] or [emitter.op("Abs", emitter._zero())])
                bodies[body] = emitter.finish(outputs=(total, *body.outputs))
        else:
            _, first_in, first_out = _LOOPS[layer.op]
            inputs = _inserted(inputs, first_in, self._zero())
            for body in layer.bodies:  # a condition that is a graph of its own takes every carried value too
                emitter = emitters.get(body) or Emitter(body, self._names, self)
                carried, outputs = emitter._declare(np.float32, (1,)), body.outputs
                if body in counts:
                    outputs = _inserted(outputs, first_out, emitter._total([carried, *counts[body]]))
                else:
                    emitter._layers.extend(body.layers)
                bodies[body] = emitter.finish(
                    inputs=_inserted(body.inputs, first_in, carried), outputs=outputs
                )
        self._counts.append(count := self._declare(np.float32, (1,)))
        attributes = {key: bodies[x] if isinstance(x, Graph) else x for key, x in layer.attributes.items()}
        return replace(layer, inputs=inputs, outputs=(count, *layer.outputs), attributes=attributes)

    def _zero(self) -> str:
        return self.constant([0], np.float32)

    def _total(self, counts: Sequence[str]) -> str:
        total = reduce(lambda first, second: self.op("Add", first, second), counts)
        self._tensors[total] = replace(self._tensors[total], shape=(1,))
        return total

    def _declare(self, dtype: Any, shape: Any = None) -> str:
        name = self._names.claim("check")
        self._tensors[name] = TensorInfo(name, np.dtype(dtype), shape)
        return name


def _inserted(names: tuple[str, ...], place: int, name: str) -> tuple[str, ...]:
    return (*(*names, "", "")[:place], name, *names[place:])


class CheckedWorkload(Workload):
    """Runs a graph from `with_checks`. `errors` has the error to raise for each count."""

    def __init__(self, workload: Workload, errors: Mapping[str, Callable[[], Exception]]) -> None:
        self._workload, self._errors = workload, errors

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        following = None if state is None else dict(state)  # a failed step leaves the sequence as it was
        results = dict(self._workload.run(inputs, None, following))
        for count, error in self._errors.items():
            if results.pop(count).item():
                raise error()
        if state is not None:
            state.update(following or {})
        return results

    @contextlib.contextmanager
    def timed(self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]) -> Iterator[Workload]:
        with self._workload.timed(inputs, record) as twin:
            yield CheckedWorkload(twin, self._errors)
