"""The backend and its workload: what crosses the backend interface, in either direction."""

import contextlib
import copy
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dinfer.backend import Backend, BackendError, Device, Graph, InputError, LayerTime, TensorInfo, Workload
from dinfer.errors import listing
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Array
from dinfer.ir.graph.strings import map_to_bytes, map_to_text
from dinfer_workers.backends.reference.blas_threads import blas_threads
from dinfer_workers.backends.reference.compiler import Scope, compile_graph, initial_state
from dinfer_workers.backends.reference.kernel import Refusal, Site, kernel_table
from dinfer_workers.backends.reference.program import MEMORY, plain_booleans, read_only


class ReferenceBackend(Backend):
    summary = "Plain NumPy kernels for ONNX and TFLite: slow, exact, and the last fallback"
    models_take_turns = False

    def device(self) -> Device:
        return Device("cpu", relative_speed=0.05)

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        scope = Scope(subgraph, subgraph.tensors, planning=True)
        reasons = {}
        for layer in subgraph.layers:
            try:
                kernel_table(subgraph.dialect).build(Site(layer, scope))
            except Refusal as refusal:
                reasons[layer.name] = str(refusal)
        return reasons

    def compile(self, subgraph: Graph) -> Workload:
        return ReferenceWorkload(subgraph, self.threads)

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        found: dict[str, TensorInfo] = {}
        scope = Scope(subgraph, ChainMap(found, dict(subgraph.tensors)), planning=True)
        for layer in subgraph.layers:
            unknown = [name for name in layer.writes if subgraph.tensors[name].dtype is None]
            if not unknown:
                continue
            site = Site(layer, scope)
            with contextlib.suppress(Refusal):
                kernel_table(subgraph.dialect).build(site)
                for name, dtype in zip(layer.outputs, site.output_dtypes, strict=True):
                    if name in unknown:
                        found[name] = replace(subgraph.tensors[name], dtype=dtype)
        return {name: info.dtype for name, info in found.items() if info.dtype is not None}


class ReferenceWorkload(Workload):
    """All state lies with the caller, so many threads may run it at once."""

    def __init__(self, graph: Graph, threads: int = 1) -> None:
        graph = get_dialect(graph.dialect).patterns.precision.widened(graph)
        try:
            with np.errstate(all="ignore"), blas_threads(threads):
                self._program = compile_graph(graph, Scope(graph, graph.tensors))
        except (Refusal, InputError) as error:  # with no request yet, the fault is the model's
            raise BackendError(f"The reference backend cannot compile {graph.name!r}: {error}") from error
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._strings_in = map_to_text if kernel_table(graph.dialect).strings_are_text else map_to_bytes
        self._state = {item.before: item.after for item in graph.state}
        self._initial = initial_state(graph)
        self._threads = threads
        self._record: Callable[[LayerTime], None] | None = None

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        wanted = self._outputs if outputs is None else tuple(outputs)
        if unknown := set(wanted).difference(self._outputs):
            raise InputError(f"There is no output {listing(unknown)}; there are {listing(self._outputs)}.")
        feeds = {name: _map_arrays(self._borrow, inputs[name]) for name in self._inputs if name in inputs} | {
            name: (state or {}).get(name, initial) for name, initial in self._initial.items()
        }
        kept = {} if state is None else self._state
        memory = feeds[MEMORY] = dict((state or {}).get(MEMORY, ()))
        with np.errstate(all="ignore"), blas_threads(self._threads):
            values = self._program.run(feeds, (*wanted, *kept.values()), self._record)
        results = {name: _map_arrays(_detach, values[name]) for name in wanted}
        if state is not None:  # only now, so that a failed run leaves the sequence as it was
            state.update({before: read_only(values[after].copy()) for before, after in kept.items()})
            if memory:
                state[MEMORY] = memory
        return results

    def timed(
        self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]
    ) -> contextlib.AbstractContextManager[Workload]:
        twin = copy.copy(self)
        twin._record = record
        return contextlib.nullcontext(twin)

    def _borrow(self, array: Array) -> Array:
        view: Array = read_only(self._strings_in(array) if _holds_strings(array) else plain_booleans(array))
        return view


def _detach(array: Array) -> Array:
    """Kernels return views freely, so a result may share memory with an input, a constant or another."""
    return map_to_bytes(array) if _holds_strings(array) else np.array(array, order="C")


def _holds_strings(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def _map_arrays(convert: Callable[[Array], Array], value: Any) -> Any:
    """ONNX's sequences are lists, its maps are dicts, and an empty optional is None."""
    if isinstance(value, np.ndarray | np.generic):
        return convert(np.asarray(value))
    if isinstance(value, list):
        return [_map_arrays(convert, item) for item in value]
    return copy.deepcopy(value)
