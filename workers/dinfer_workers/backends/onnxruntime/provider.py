"""Opens onnxruntime's sessions on one execution provider, and says what that leaves to the CPU."""

import os
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from dinfer.backend import Graph, UsageError
from dinfer.errors import brief
from dinfer.ir.dialects.onnx.facts import SHAPE_ARITHMETIC, SHAPE_READERS
from dinfer_workers.backends.checks import IS_CHECK

# Unless this is set before it loads, onnxruntime stores a device id and reports usage to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as onnxruntime

CPU = "CPUExecutionProvider"

_FATAL_ONLY = 4  # errors reach the caller as exceptions, and need not be printed too
_FAULTY_REWRITES = {"ExpandElimination"}  # it takes an Expand from 1 to 0 for one that changes nothing
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ (?:[^(]*\([^)]*\)\S* )?"
)


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    """The paths of the operator libraries that every session gets."""

    def session_options(self, threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        for path in self.libraries:
            options.register_custom_ops_library(path)
        return options

    def open(self, model: bytes, options: Any, without: Collection[str] = ()) -> Any:
        """`without` names rewrites of onnxruntime's that are not to run."""
        if self.name != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = onnxruntime.InferenceSession(
            model,
            options,
            [(self.name, dict(self.options))],
            enable_fallback=False,
            disabled_optimizers={*_FAULTY_REWRITES, *without},
        )
        if self.name not in session.get_providers():  # onnxruntime only logs that, and goes on with the CPU
            raise RuntimeError(f"onnxruntime could not load {self.name}")
        return session

    def left_to_the_cpu(self, session: Any) -> dict[str, str]:
        """The operator of each node that the provider did not take, by the node's name.

        Asking onnxruntime to forbid these (`session.disable_cpu_ep_fallback`) would name none, and would also
        forbid the arithmetic on shapes, which it puts on the CPU on purpose.
        """
        parts = [] if self.name == CPU else session.get_provider_graph_assignment_info()
        return {node.name: node.op_type for x in parts if x.ep_name != self.name for node in x.get_nodes()}


def misplaced(graph: Graph, on_the_cpu: Mapping[str, str]) -> dict[str, str]:
    """Those of the nodes that touch data, each under the name of the graph's layer that it is or is inside.

    Shapes are on the host, and wanted there, so arithmetic on them moves no tensor off the device. The
    layers of a check are not the model's, and may run anywhere.
    """
    if not on_the_cpu:
        return {}
    owners = {inner.name: layer.name for layer in graph.layers for inner in layer.walk()}
    checks = {inner.name for layer in graph.layers for inner in layer.walk() if IS_CHECK in inner.details}
    on_shapes = _on_shapes(graph, set()) | checks
    # Of a node that onnxruntime made, only the operator is known.
    reads_shapes = any(inner.op_type in SHAPE_READERS for layer in graph.layers for inner in layer.walk())
    excused = SHAPE_ARITHMETIC if reads_shapes else set()
    return {
        owners.get(name, name): op_type
        for name, op_type in on_the_cpu.items()
        if name not in on_shapes and (name in owners or op_type not in excused)
    }


def _on_shapes(graph: Graph, outer: set[str]) -> set[str]:
    """The names of the layers that compute with nothing but shapes and small constants."""
    known = outer | {name for name, weight in graph.constants.items() if weight.is_small}
    names: set[str] = set()
    for layer in graph.layers:
        names.update(*(_on_shapes(body, known) for body in layer.bodies))
        if layer.op_type in SHAPE_READERS or (not layer.bodies and known.issuperset(layer.reads)):
            known.update(layer.writes)
            names.add(layer.name)
    return names


def load_libraries(paths: str) -> tuple[str, ...]:
    """From the option `custom_ops`. A bare file name is made absolute, or the linker would search for it."""
    libraries = tuple(dict.fromkeys(os.path.abspath(path) for path in paths.split(",") if path))
    for path in libraries:
        _keep_loaded(path)
    return libraries


@cache
def _keep_loaded(path: str) -> Any:
    """onnxruntime unloads a library with the last options that name it, which each probe would repeat."""
    if not os.path.isfile(path):
        raise UsageError(f"The option custom_ops names {path}, but {socket.gethostname()} has no such file.")
    try:
        return Provider(libraries=(path,)).session_options(threads=1)
    except Exception as error:
        raise UsageError(
            f"The option custom_ops names {path}, which is not an operator library that onnxruntime "
            f"can load: {explain(error)}"
        ) from None


def explain(error: Exception) -> str:
    return brief(_SOURCE_LOCATION.sub("", str(error)), 600)
