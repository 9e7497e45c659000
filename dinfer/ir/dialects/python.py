"""A Python model as a graph of one layer. Its files are the graph's weights, so they travel as weights do."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinfer.errors import ModelError, UnimplementedError
from dinfer.ir.dialects.copies import Copies
from dinfer.ir.dialects.dialect import Dialect, ModelFile, Trait
from dinfer.ir.graph import Array, Graph, Layer, Shape, TensorInfo, Weight

PYTHON = "python"
"""The name of the dialect, and of the only backend that runs it."""


def program_graph(
    files: Mapping[str, Path],
    script: str,
    name: str,
    version: str,
    config: Mapping[str, Any],
    origin: str = "",
) -> Graph:
    """`files` go by their path in the model's folder, such as "1/model.py", and `script` is one of those.

    `config` is in Triton's JSON form. The files are read now, and may change afterwards. One that is a folder
    is made empty. `origin` is where the model's folder is on this host.
    """
    if script not in files:
        raise ModelError(f"The Python model {name!r} has no file {script}.")
    weights, folders = {}, []
    with Copies() as copies:
        for location, path in sorted(files.items()):
            if location != script and path.is_dir():
                folders.append(location)
                continue
            try:
                content = copies.of(path)
            except OSError as error:
                raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
            weights[location] = Weight(content, 0, content.size)
        copies.check_belong_together()
    attributes = {
        "script": script,
        "version": version,
        "config": json.dumps(config),
        "origin": origin,
        "folders": tuple(folders),
        "executables": tuple(location for location in weights if os.access(files[location], os.X_OK)),
    }
    layer = Layer(name, f"{PYTHON}.Model", (), (), attributes, captures=tuple(weights))
    tensors = {each: TensorInfo(each, np.dtype(np.uint8), (weights[each].length,)) for each in weights}
    return Graph(PYTHON, name, (), (), (layer,), tensors, weights)


class PythonDialect(Dialect):
    name = engine = platform = PYTHON

    def read(self, file: ModelFile) -> Mapping[str, Graph]:
        raise UnimplementedError(f"Cannot read {file.path}: a Python model is served from a repository.")

    def write(self, graph: Graph, path: Path) -> None:
        """As a folder, which must be new. The graph may have come over a port, so no name is trusted."""
        (layer,) = graph.layers
        for location in layer.attributes["folders"]:
            check_location(location)
            (path / location).mkdir(parents=True, exist_ok=True)
        for location, weight in graph.constants.items():
            check_location(location)
            target = path / location
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                weight.write_to(file)
            if location in layer.attributes["executables"]:
                target.chmod(0o700)

    def decode(self, info: TensorInfo, weight: Weight) -> Array:
        return np.frombuffer(weight.view(), np.uint8)

    def traits(self, graph: Graph, layer: Layer) -> Trait:
        return Trait.RANDOM | Trait.HIDDEN_STATE

    def is_identity(self, graph: Graph, layer: Layer) -> bool:
        return False

    def multiplies(self, layer: Layer, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        return 0

    def typical_shapes(self, graph: Graph, inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return {name: (weight.length,) for name, weight in graph.constants.items()}


def check_location(location: str) -> None:
    if "\0" in location or {"", os.curdir, os.pardir} & set(location.split("/")):
        raise ModelError(f"Expected a path inside a Python model's folder, not {location!r}.")
