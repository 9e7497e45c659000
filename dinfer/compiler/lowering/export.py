"""Writes a model in another dialect, whole or not at all."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.lowering import lower
from dinfer.compiler.lowering.fixed_shapes import with_input_shapes
from dinfer.compiler.passes import Optimization, optimize
from dinfer.errors import Error, UsageError
from dinfer.ir.dialects import get_dialect, write_model
from dinfer.ir.graph import Graph, Shape, TensorInfo

_TARGETS = {".onnx": "onnx", ".tosa": "tosa"}


def target_of(path: Path, source: str) -> str:
    """The dialect that the path's suffix asks for. What is wrong with a path is said before any work."""
    if path.suffix.lower() not in _TARGETS:
        raise UsageError(f"Cannot tell the format from {str(path)!r}; end it in {' or '.join(_TARGETS)}.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise UsageError(f"Cannot write {path}: it is not a regular file.")
    if path.exists() and os.path.exists(source) and path.samefile(source):
        raise UsageError(f"{path} is the model itself; give another name.")
    return _TARGETS[path.suffix.lower()]


def single_batches(graph: Graph, target: str, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """TOSA has no free sizes. For each input whose only one is the first: its shape for a batch of one."""
    ones = (replace(info, shape=(1, *info.shape[1:])) for info in _free_inputs(graph, given) if info.shape)
    return {info.name: info.static_shape for info in ones if info.static_shape and target == "tosa"}


def _free_inputs(graph: Graph, given: Mapping[str, Shape]) -> list[TensorInfo]:
    infos = (graph.tensors[name] for name in graph.inputs if name not in given)
    return [info for info in infos if info.shape and not isinstance(info.shape[0], int)]


def export(graph: Graph, target: str, path: Path, shapes: Mapping[str, Shape]) -> Graph:
    """Gives the graph that it wrote. `shapes` fixes those of some inputs."""
    dialect = get_dialect(graph.dialect)
    graph = dialect.expose_state(dialect.infer(with_input_shapes(graph, shapes)) if shapes else graph)
    lowered = lower(optimize(graph, Evaluator(), Optimization())[0], target)
    try:
        with tempfile.TemporaryDirectory(prefix=".dinfer-", dir=path.parent) as folder:
            write_model(lowered, Path(folder, path.name))
            # A large model has its weights in a second file, which has to be there first.
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from error
    return lowered
