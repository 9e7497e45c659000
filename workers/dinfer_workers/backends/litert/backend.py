"""TFLite subgraphs on LiteRT's interpreter, with XNNPACK."""

import contextlib
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from dinfer.backend import Backend, BackendError, Graph, InputError, Layer, LayersFailed, TensorInfo, Workload
from dinfer.errors import brief
from dinfer.ir.dialects.tflite import facts, tensors, writer
from dinfer.ir.graph import BOUNDARY_INPUTS, STRING, Array, Shape
from dinfer.ir.graph.order import post_order
from dinfer.ir.graph.scratch import scratch_root
from dinfer.ir.graph.strings import as_bytes
from dinfer_workers.backends.litert.detections import detections_of
from dinfer_workers.backends.litert.hazards import find_hazard, find_wrong_weights
from dinfer_workers.backends.probing import kind_of
from dinfer_workers.backends.shedding import is_large, shed_mappings_of, shedding, weight_bytes

_MOST_EMBEDDED_BYTES = 8 << 20  # building a flatbuffer takes four times its size
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|h):\d+ ")
_ABOUT_THE_REQUEST = re.compile(
    r"out of bounds|indices|index|broadcast|num_input_elements|prepare", re.IGNORECASE
)
_MISSING_KERNEL = re.compile(r"Didn't find op|unresolved custom op|Select TensorFlow op", re.IGNORECASE)


class LiteRtBackend(Backend):
    summary = f"TFLite: every layer that LiteRT {version('ai-edge-litert')} has a kernel for, with XNNPACK"
    models_take_turns = False

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        _spend_greeting()

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        if subgraph.dialect != "tflite":
            return {layer.name: "it runs only TFLite layers" for layer in subgraph.layers}
        accepted: set[Hashable] = set()
        hazards = {x.name: reason for x in subgraph.layers if (reason := find_hazard(subgraph, x))}
        refusals = dict(hazards)
        for layer in subgraph.layers:
            kind = kind_of(subgraph, layer, subgraph.tensors)
            if kind in accepted or layer.name in hazards:
                continue
            if reason := _refusal(subgraph.subgraph(_with_weights(subgraph, layer), layer.writes)):
                refusals[layer.name] = reason
            else:
                accepted.add(kind)
        # Alone, a layer can fail on a placeholder shape that the whole graph would have replaced.
        return refusals if hazards or (refusals and _refusal(subgraph, strict=True)) else {}

    def compile(self, subgraph: Graph) -> Workload:
        with shedding(subgraph):
            if reasons := {x.name: why for x in subgraph.layers if (why := find_wrong_weights(subgraph, x))}:
                raise LayersFailed(reasons)
            return _Workload(subgraph, self.threads)


class _Model:
    """A graph as a file that LiteRT can map. The file has no name, so no crash can leave it behind."""

    def __init__(self, graph: Graph) -> None:
        size = weight_bytes(graph)
        descriptor, name = tempfile.mkstemp(prefix="dinfer-", dir=scratch_root(size))
        weakref.finalize(self, os.close, descriptor)
        try:
            writer.write(graph, Path(name), append=size > _MOST_EMBEDDED_BYTES)
        finally:
            os.unlink(name)
        self.path = f"/dev/fd/{descriptor}"
        self._descriptor, self._is_large = descriptor, is_large(graph)

    def shed(self) -> None:
        """XNNPACK has read the weights, and runs on its own repacked copies."""
        if self._is_large:
            shed_mappings_of(self._descriptor)


class _Instance:
    """An interpreter, resized as its inputs require."""

    def __init__(self, model: _Model, threads: int, xnnpack: bool = True) -> None:
        kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(model.path, num_threads=threads, experimental_op_resolver_type=kernels)
        self._model, self._is_new = model, True
        self._shapes: dict[int, Shape] = {
            detail["index"]: tuple(detail["shape"]) for detail in self.interpreter.get_input_details()
        }
        self._allocated = False

    def allocate(self) -> None:
        self.interpreter.allocate_tensors()
        self._allocated = True
        if self._is_new:
            self._model.shed()
            self._is_new = False

    def invoke(self, inputs: Mapping[int, Array]) -> None:
        for index, array in inputs.items():
            if self._shapes.get(index, array.shape) != array.shape:
                self.interpreter.resize_tensor_input(index, array.shape)
                self._shapes[index], self._allocated = array.shape, False
        if not self._allocated:
            try:
                self.allocate()
            except RuntimeError as error:
                raise InputError(f"The model cannot take inputs of these shapes: {_explain(error)}") from None
        for index, array in inputs.items():
            if array.size or array.dtype == STRING:  # even no strings have a header, which kernels read
                self.interpreter.set_tensor(index, _as_litert_reads(array))
        self.interpreter.invoke()

    def read(self, index: int) -> Array:
        try:
            return np.asarray(self.interpreter.get_tensor(index))
        except ValueError:  # LiteRT hands out no empty tensor
            detail = next(item for item in self.interpreter.get_tensor_details() if item["index"] == index)
            if all(detail["shape"]):
                raise
            return np.empty(detail["shape"], STRING if detail["dtype"] is np.bytes_ else detail["dtype"])


def _as_litert_reads(array: Array) -> Array:
    """Of a string at rank 0 it takes the array's own memory, which in an object array is a pointer."""
    if array.ndim or array.dtype != STRING:
        return array
    text = as_bytes(array.item())
    return np.ndarray((), f"S{len(text)}", text)  # np.array would give an empty string one byte


class _Workload(Workload):
    def __init__(self, subgraph: Graph, threads: int) -> None:
        self._detections = detections_of(subgraph)
        numbers = [each.number for each in self._detections if each.number not in subgraph.outputs]
        subgraph = replace(subgraph, outputs=(*subgraph.outputs, *numbers))
        indices = writer.tensor_indices(subgraph)
        self._inputs = [(name, indices[name]) for name in subgraph.inputs]
        self._outputs = [(name, indices[name]) for name in subgraph.outputs]
        self._state = [(item.before, indices[item.before], indices[item.after]) for item in subgraph.state]
        self._initial = {
            item.before: np.array(tensors.decode(subgraph.tensors[item.before], item.initial))
            for item in subgraph.state
        }
        self._hides_state = facts.changes_hidden_state(subgraph)
        self._model, self._threads = _Model(subgraph), threads
        try:
            self._instance: _Instance | None = _prepare(subgraph, self._model, threads)
        except (RuntimeError, ValueError) as error:
            raise BackendError(_explain(error)) from error

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        # It is put back only after a good run, since a failure can leave it half resized.
        instance, self._instance = self._instance, None
        if self._hides_state:  # which cannot be read or reset, so each sequence has its own interpreter
            instance = state.get("") if state else None
        instance = instance or _Instance(self._model, self._threads)
        feeds = {index: inputs[name] for name, index in self._inputs}
        for name, before, _ in self._state:
            feeds[before] = (state or self._initial)[name]
        try:
            instance.invoke(feeds)
        except (RuntimeError, ValueError) as error:
            raise (InputError if _ABOUT_THE_REQUEST.search(str(error)) else BackendError)(
                _explain(error)
            ) from None
        results = {name: instance.read(index) for name, index in self._outputs}
        for detections in self._detections:
            detections.clear_unused(results)
        if state is not None:
            state.update({name: instance.read(after) for name, _, after in self._state})
        if not self._hides_state:
            self._instance = instance
        elif state is not None:
            state[""] = instance
        return results


def _prepare(graph: Graph, model: _Model, threads: int, strict: bool = False) -> _Instance:
    """A free dimension, or an inner tensor with no shape, is a placeholder: only a real input can tell."""
    # A query about a whole model must not repack its weights: it may be far too large for this worker.
    instance = _Instance(model, threads, xnnpack=not (strict and is_large(graph)))
    try:
        instance.allocate()
    except RuntimeError as error:
        fixed = all(graph.tensors[name].static_shape is not None for name in graph.inputs)
        fixed = fixed and all(graph.tensors[n].shape for n in graph.details.get(BOUNDARY_INPUTS, ()))
        if strict or fixed or _MISSING_KERNEL.search(str(error)):
            raise
        return _Instance(model, threads)
    return instance


def _refusal(graph: Graph, strict: bool = False) -> str | None:
    if any(graph.tensors[name].dtype is None for name in graph.inputs):
        return None  # a handle or a list, which stays with the layer that made it and shares its verdict
    try:
        _prepare(graph, _Model(graph), threads=1, strict=strict)
    except (RuntimeError, ValueError) as error:
        return brief(_explain(error), 240)
    return None


def _with_weights(graph: Graph, layer: Layer) -> list[Layer]:
    """The layer, after those that unpack its weights: XNNPACK takes some layers only with fixed weights."""

    def unpackers(consumer: Layer) -> list[Layer]:
        producers = (graph.producers.get(name) for name in consumer.inputs)
        return [p for p in producers if p is not None and p.op_type in ("DENSIFY", "DEQUANTIZE")]

    return post_order([layer], unpackers)


def _explain(error: Exception) -> str:
    return brief(_SOURCE_LOCATION.sub("", str(error)), 600)


@cache
def _spend_greeting() -> None:
    """LiteRT announces XNNPACK on stderr once per process, and has no setting against it."""
    infos = {name: TensorInfo(name, np.dtype(np.float32), (1,)) for name in "xy"}
    graph = Graph("tflite", "", ("x",), ("y",), (Layer("y", "tflite.ABS", ("x",), ("y",)),), infos)
    model = _Model(graph)
    with _stderr_discarded():
        _Instance(model, threads=1).allocate()


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    sys.stderr.flush()
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
