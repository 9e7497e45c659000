"""Finds the bytes that a tensor refers to, and refuses those outside the model's folder."""

import os
from pathlib import Path

from onnx import TensorProto

from dinfer.dialects.dialect import ModelFile
from dinfer.dialects.onnx.skeleton import THIS_FILE
from dinfer.errors import ModelError
from dinfer.graph import MappedFile, Weight


class ExternalData:
    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._files = {THIS_FILE: model.content}

    def weight(self, tensor: TensorProto, expected_length: int) -> Weight:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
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
        outside = ModelError(f"the external data of {tensor!r}, {location!r}, is outside the model's folder")
        if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise outside
        self._model.fetch(location)
        path = (self._model.path.parent / location).resolve()
        if not path.exists():  # the model may be a link to the folder that has its data
            path = (self._model.path.resolve().parent / location).resolve()
        # In the hub's cache the model and its data are both links into one other folder.
        folders: set[Path] = {self._model.path.parent.resolve(), self._model.path.resolve().parent}
        if not any(path.is_relative_to(folder) for folder in folders):
            raise outside
        if not path.is_file():
            raise ModelError(f"the external data of {tensor!r}, {location!r}, is missing from its folder")
        try:
            return MappedFile.open(path, self._model.private)
        except OSError as error:
            raise ModelError(f"its external data {location!r} cannot be read: {error.strerror}") from error
