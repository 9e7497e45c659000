"""The names of a classifier's classes, and its best scores."""

import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dinfer.errors import InputError
from dinfer.ir.graph import Array
from dinfer.ir.tensorfiles.reading import read_bytes
from dinfer.text import decode_text

_NUMBERED = re.compile(r"\s*([0-9]{1,9})(?::\s*|\s+)(\S.*)")
_MAX_PACKED_BYTES = 1 << 24


@dataclass(frozen=True)
class Labels:
    source: str
    names: Mapping[int, str]
    numbered: bool = False
    """Whether the file gave each name its class, so that their count need not be the model's."""

    def for_classes(self, count: int) -> Mapping[int, str] | None:
        """None if they are another output's. ImageNet's lists often start with a class that models lack."""
        if len(self.names) == count + 1 and self.names.get(0, "").lower() in ("background", "dummy"):
            return {index - 1: name for index, name in self.names.items()}
        fits = max(self.names, default=count) < count if self.numbered else len(self.names) == count
        return self.names if fits else None


def read_labels(path: str | os.PathLike[str]) -> Labels:
    """From a text file with a name on each line, or from a TFLite model that has one packed in it."""
    data = read_bytes(Path(path))
    if data[4:8] == b"TFL3":
        if packed := packed_labels(path):
            return packed[0]
        raise InputError(f"{path} has no labels packed in it; give a text file with one on each line.")
    labels = _parse(os.fspath(path), data)
    if not any(labels.names.values()):
        raise InputError(f"{path} is empty; expected a label on each line.")
    return labels


def packed_labels(model: str | os.PathLike[str]) -> list[Labels]:
    """TFLite's tools append a model's associated files to it as a zip archive."""
    try:
        with zipfile.ZipFile(model) as archive:
            packed = {
                member.filename: archive.read(member)
                for member in archive.infolist()
                if member.filename.endswith(".txt") and member.file_size <= _MAX_PACKED_BYTES
            }
    except Exception:  # most models have no archive, and a damaged one costs only the names
        return []
    return [_parse(f"{name} in {model}", data) for name, data in packed.items()]


def best_classes(scores: Array, count: int) -> Array:
    """For each run of the last dimension, the indices of the highest scores, the first of equals first."""
    rows = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    return np.argsort(-rows, axis=1, kind="stable")[:, :count]


def _parse(source: str, data: bytes) -> Labels:
    text = decode_text(data, source, InputError, "Give --labels a UTF-8 file with a label on each line")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    numbered = {int(found[1]): found[2] for line in lines if (found := _NUMBERED.fullmatch(line))}
    if len(numbered) == sum(map(bool, lines)) and min(numbered, default=2) <= 1:
        return Labels(source, numbered, numbered=True)
    return Labels(source, dict(enumerate(lines)))
