"""Finds the bytes that a tensor refers to."""

import itertools
import os
from typing import BinaryIO

from onnx import TensorProto

from dinfer.errors import ModelError
from dinfer.ir.dialects.dialect import ModelFile
from dinfer.ir.dialects.onnx.functions import walk
from dinfer.ir.dialects.onnx.skeleton import THIS_FILE, FileSlices, parse_skeleton
from dinfer.ir.graph import MappedFile, Weight


class ExternalData:
    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._files = {THIS_FILE: model.content}

    def weight(self, tensor: TensorProto, expected_length: int) -> Weight:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        if location not in self._files:
            self._files[location] = self._open(location, tensor.name)
        file = self._files[location]
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", expected_length))
        if offset < 0 or length < 0 or offset + length > file.size:
            raise ModelError(
                f"{tensor.name!r} needs bytes {offset} to {offset + length} of {location!r}, "
                f"which has {file.size}"
            )
        return Weight(file, offset, length)

    def _open(self, location: str, tensor: str) -> MappedFile:
        try:
            return self._model.fetch(location)
        except ModelError as error:
            raise ModelError(f"the external data of {tensor!r}, {location!r}, {error}") from error


def locations(file: BinaryIO) -> dict[str, str]:
    """The other files that a model names, each with the SHA-1 that it states, if any. It reads no weights."""
    model = parse_skeleton(FileSlices(file))
    nodes = walk(itertools.chain(model.graph.node, *(function.node for function in model.functions)))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(each.g for each in attributes if each.HasField("g"))]
    tensors = [*(item for graph in graphs for item in graph.initializer), *(each.t for each in attributes)]
    entries = ({entry.key: os.fsdecode(entry.value) for entry in each.external_data} for each in tensors)
    named = (each for each in entries if each.get("location", THIS_FILE) != THIS_FILE)
    return {each["location"]: each.get("checksum", "") for each in named}
