"""ONNX subgraphs on onnxruntime's CPU provider, and TFLite ones that are lowered to ONNX."""

import re
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from dinfer.backend import (
    Backend,
    BackendError,
    Device,
    Graph,
    InputError,
    Layer,
    LayersFailed,
    LayerTime,
    TensorInfo,
    Workload,
    initial_value,
)
from dinfer.errors import brief
from dinfer.ir.dialects.onnx.float16 import widened
from dinfer.ir.dialects.onnx.tensors import to_dtype
from dinfer.ir.dialects.onnx.writer import to_model
from dinfer.ir.dialects.patterns import IN_FLOAT32
from dinfer.ir.graph import STRING, Array, Weight
from dinfer.ir.graph.decoder import CACHE_GROWS
from dinfer.ir.graph.strings import map_to_bytes, map_to_text
from dinfer_workers.backends.onnxruntime.boundaries import refitted, with_counted_sizes
from dinfer_workers.backends.onnxruntime.by_row import with_products_by_row
from dinfer_workers.backends.onnxruntime.gaps import find_gaps, has_signed_products
from dinfer_workers.backends.onnxruntime.profile import profiled
from dinfer_workers.backends.onnxruntime.provider import (
    CPU,
    Provider,
    explain,
    load_libraries,
    misplaced,
    onnxruntime,
)
from dinfer_workers.backends.onnxruntime.saturation import kernels_saturate
from dinfer_workers.backends.onnxruntime.unsigned import with_unsigned_activations, with_unsigned_factors
from dinfer_workers.backends.onnxruntime.versions import changed_since, restated
from dinfer_workers.backends.probing import kind_of
from dinfer_workers.backends.shedding import shedding

_InvalidArgument = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
_ABOUT_THE_REQUEST = re.compile(
    r"by zero|broadcast|shape|dimension|out of (?:data )?(?:bounds|range)|must be in range|indices",
    re.IGNORECASE,
)
# These take a DequantizeLinear and a QuantizeLinear as leave to round otherwise. In TFLite each is meant.
_REQUANTIZING_REWRITES = ("DoubleQDQPairsRemover", "WeightBiasQuantization")


class OnnxRuntimeBackend(Backend):
    summary = f"ONNX and TFLite: every layer that onnxruntime {onnxruntime.__version__} has a CPU kernel for"
    models_take_turns = False
    defaults: ClassVar[Mapping[str, bool | int | float | str]] = {"custom_ops": ""}
    privileged: ClassVar[tuple[str, ...]] = ("custom_ops",)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.provider = Provider(libraries=load_libraries(self.options["custom_ops"]))

    def device(self) -> Device:
        return Device("cpu", caches_in_place=True)

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        if subgraph.dialect == "tflite":
            from dinfer_workers.backends.onnxruntime.lowered import lowered_refusals  # slow to import

            return lowered_refusals(subgraph, self.support)
        if subgraph.dialect != "onnx":
            return {layer.name: "it runs only ONNX and TFLite layers" for layer in subgraph.layers}
        refusals, tensors = _probe_layers(subgraph, self.provider)
        refusals = find_gaps(subgraph, tensors) | refusals
        kept = (name for item in subgraph.state for name in (item.before, item.after))
        for name in (*subgraph.inputs, *subgraph.outputs, *kept):
            info = subgraph.tensors[name]
            if info.dtype is not None and not info.can_cross:
                producer = [subgraph.producers[name]] if name in subgraph.producers else []
                for layer in producer or subgraph.consumers.get(name, ()):
                    refusals[layer.name] = f"it cannot exchange {info.dtype} with NumPy"
        return refusals

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        on_the_cpu = Provider(libraries=self.provider.libraries)
        tensors = _probe_layers(subgraph, on_the_cpu)[1] if subgraph.dialect == "onnx" else {}
        return {name: info.dtype for name, info in tensors.items() if info.dtype is not None}

    def compile(self, subgraph: Graph) -> Workload:
        compile_onnx = partial(self._compile_onnx, threads=self.threads)
        if subgraph.dialect == "onnx":
            return compile_onnx(subgraph, is_lowered=False)
        from dinfer_workers.backends.onnxruntime.lowered import LoweredWorkload

        return LoweredWorkload(subgraph, partial(compile_onnx, is_lowered=True))

    def _compile_onnx(self, subgraph: Graph, threads: int, is_lowered: bool) -> Workload:
        without = _REQUANTIZING_REWRITES if is_lowered else ()
        if is_lowered and self.provider.name == CPU:
            subgraph = with_unsigned_activations(subgraph)
        if self.provider.name == CPU:
            subgraph = with_unsigned_factors(subgraph)
        # Left to itself, it would choose a float16 layer's precision by the neighbours that the cut has left.
        if IN_FLOAT32 in subgraph.details and self.provider.name == CPU:
            subgraph = widened(subgraph)
        return _Session(subgraph, partial(self._open_session, threads, without), is_lowered)

    def _open_session(
        self, threads: int, without: Sequence[str], subgraph: Graph, profile_prefix: str
    ) -> Any:
        options = self.provider.session_options(threads)
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        # Without it the int8 kernels saturate on AVX2, which can move an answer by a quarter of its peak.
        # It makes every weight uint8, though, which no kernel for int8 activations takes.
        if not has_signed_products(subgraph) and kernels_saturate():
            options.add_session_config_entry("session.x64quantprecision", "1")
        # A pool that spins after its run would take the cores from the next stage.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if CACHE_GROWS in subgraph.details:
            # It would keep a layout for every length of context, and every buffer that a cache has outgrown.
            options.enable_mem_pattern = False
            options.enable_cpu_mem_arena = not subgraph.details[CACHE_GROWS]
        files: dict[str, memoryview] = {}

        def locate(_name: str, weight: Weight) -> tuple[str, int]:
            files[file := f"weight{len(files)}"] = weight.view()
            return file, 0

        older = restated(subgraph, _loads)
        for layer in subgraph.layers:
            if reason := changed_since(layer, subgraph, older):
                raise BackendError(f"layer {layer.name!r}: {reason}")
        if CACHE_GROWS in subgraph.details and self.provider.name == CPU and not profile_prefix:
            older = with_products_by_row(older)
        model = to_model(with_counted_sizes(older), locate).SerializeToString()
        if files:
            views = list(files.values())
            options.add_external_initializers_from_files_in_memory(list(files), views, list(map(len, views)))
        try:
            with shedding(subgraph):
                session = _open_optimized(self.provider, model, options, without)
        except Exception as error:
            raise BackendError(explain(error)) from error
        # A layer that the provider takes alone may yet go to the CPU among others.
        strays = misplaced(subgraph, self.provider.left_to_the_cpu(session))
        if known := [layer.name for layer in subgraph.layers if layer.name in strays]:
            raise LayersFailed({name: _not_taken(self.provider, strays[name]) for name in known})
        if strays:  # nodes of onnxruntime's own making
            raise BackendError(_not_taken(self.provider, next(iter(strays.values()))))
        return session


class _Session(Workload):
    def __init__(
        self,
        subgraph: Graph,
        open_session: Callable[[Graph, str], Any],
        is_lowered: bool,
        profile_prefix: str = "",
    ) -> None:
        self._subgraph, self._open_session, self._is_lowered = subgraph, open_session, is_lowered
        self._session = open_session(subgraph, profile_prefix)
        self._outputs = [
            *subgraph.outputs,
            *(x.after for x in subgraph.state if x.after not in subgraph.outputs),
        ]
        self._initial = {x.before: initial_value(subgraph, x) for x in subgraph.state}
        # A value with no dtype may be an optional that holds strings.
        self._text_inputs, self._text_outputs = (
            [name for name in names if (dtype := subgraph.tensors[name].dtype) is None or dtype == STRING]
            for names in (subgraph.inputs, subgraph.outputs)
        )

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        if not self._outputs:  # only dead layers, left by --no-optimize, which onnxruntime refuses to run
            return {}
        if self._text_inputs:
            texts = (name for name in self._text_inputs if _holds_strings(inputs.get(name)))
            inputs = {**inputs, **{name: map_to_text(inputs[name]) for name in texts}}
        if self._initial:
            inputs = {**inputs, **(state or self._initial)}
        results = dict(zip(self._outputs, self._compute(inputs), strict=True))
        if self._initial:
            shown = self._subgraph.outputs
            if state is not None:  # an output belongs to the caller, who may change it
                for item in self._subgraph.state:
                    state[item.before] = (
                        results[item.after].copy() if item.after in shown else results[item.after]
                    )
            results = {name: results[name] for name in shown}
        for name in self._text_outputs:
            if _holds_strings(results[name]):
                results[name] = map_to_bytes(results[name])
        return results

    def in_place(
        self, buffers: Mapping[str, tuple[str, Array]]
    ) -> Callable[[Mapping[str, Array]], Mapping[str, Array]] | None:
        if self._session.get_providers()[0] != CPU:  # a device cannot write to these buffers
            return None
        binding, written = self._session.io_binding(), {output for output, _ in buffers.values()}
        others = [name for name in self._outputs if name not in written]
        for name in others:  # first, so that they are the first of its outputs
            binding.bind_output(name)
        for name, (output, buffer) in buffers.items():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(buffer)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(output, value)

        def run(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
            for name in self._subgraph.inputs:
                if name not in buffers:
                    binding.bind_cpu_input(name, inputs[name])
            try:
                self._session.run_with_iobinding(binding)
                values = binding.get_outputs_as_ortvaluevector()
                return {name: values[place].numpy().copy() for place, name in enumerate(others)}
            except Exception as error:
                raise BackendError(explain(error)) from None
            finally:
                for name in inputs.keys() & self._subgraph.inputs:  # which may hold a lease
                    binding.bind_cpu_input(name, np.empty(0, inputs[name].dtype))
                for name in others:  # or each binding would keep its logits, and the next run must fit them
                    binding.bind_output(name)

        return run

    def _compute(self, inputs: Mapping[str, Array]) -> Any:
        try:
            return self._session.run(self._outputs, inputs)
        except Exception as error:
            if (subgraph := refitted(self._subgraph, inputs)) is None:
                callers_fault = isinstance(error, _InvalidArgument) or _ABOUT_THE_REQUEST.search(str(error))
                raise (InputError if callers_fault else BackendError)(explain(error)) from None
        self._session, self._subgraph = self._open_session(subgraph, ""), subgraph
        return self._compute(inputs)

    def timed(
        self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]
    ) -> AbstractContextManager[Workload]:
        def open_twin(profile_prefix: str) -> tuple[Workload, Any]:
            twin = _Session(
                refitted(self._subgraph, inputs) or self._subgraph,
                self._open_session,
                self._is_lowered,
                profile_prefix,
            )
            return twin, twin._session

        return profiled(self._subgraph, open_twin, inputs, record, by_origins=self._is_lowered)


def _holds_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSU"


def _loads(model: bytes) -> bool:
    try:
        Provider().open(model, Provider().session_options(threads=1))
    except Exception:
        return False
    return True


def _open_optimized(provider: Provider, model: bytes, options: Any, without: Sequence[str]) -> Any:
    try:
        return provider.open(model, options, without)
    except Exception as error:
        # From opset 21, its own rewrites disagree about an int8 QuantizeLinear next to a Transpose.
        if "does not match y_zero_point" not in str(error):
            raise
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return provider.open(model, options, without)


def _not_taken(provider: Provider, op_type: str) -> str:
    return f"{provider.name} leaves its {op_type} to the CPU"


def _probe_layers(graph: Graph, provider: Provider) -> tuple[dict[str, str], dict[str, TensorInfo]]:
    """The refusals, and the tensors with the types that onnxruntime gave to those that had none."""
    refusals, tensors = {}, dict(graph.tensors)
    accepted: dict[Hashable, list[np.dtype[Any] | None]] = {}
    older = restated(graph, _loads)
    for layer in graph.layers:
        if reason := changed_since(layer, graph, older):
            refusals[layer.name] = reason
            continue
        if any(tensors[name].dtype is None and not tensors[name].details for name in layer.reads):
            continue  # it stays with the layer that made the untyped value, and shares its verdict
        kind = kind_of(graph, layer, tensors)
        verdict = accepted[kind] if kind in accepted else _probe(older, layer, tensors, provider)
        if isinstance(verdict, str):
            refusals[layer.name] = verdict
            continue
        accepted[kind] = verdict
        for name, dtype in zip(layer.writes, verdict, strict=True):
            if tensors[name].dtype is None:
                tensors[name] = replace(tensors[name], dtype=dtype)
    return refusals, tensors


def _probe(
    graph: Graph, layer: Layer, tensors: Mapping[str, TensorInfo], provider: Provider
) -> str | list[np.dtype[Any] | None]:
    """Loads the layer alone, with its large weights as inputs. Gives its outputs' types, or a refusal."""
    infos = {name: tensors[name] for name in layer.reads} | {name: TensorInfo(name) for name in layer.writes}
    constants = {name: graph.constants[name] for name in layer.reads if name in graph.constants}
    constants = {name: weight for name, weight in constants.items() if weight.is_small}
    inputs = tuple(name for name in layer.reads if name not in constants)
    alone = replace(layer, name=layer.op_type)
    probe = Graph("onnx", "probe", inputs, layer.writes, (alone,), infos, constants, details=graph.details)
    options = provider.session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = provider.open(to_model(with_counted_sizes(probe)).SerializeToString(), options)
    except Exception as error:
        return brief(explain(error), 240)
    for op_type in misplaced(probe, provider.left_to_the_cpu(session)).values():
        return _not_taken(provider, op_type)
    return [_parse_type(output.type) for output in session.get_outputs()]


def _parse_type(text: str) -> np.dtype[Any] | None:
    match = re.fullmatch(r"tensor\((\w+)\)", text)
    element_type = getattr(TensorProto, match[1].upper(), None) if match else None
    return None if element_type is None else to_dtype(element_type)
