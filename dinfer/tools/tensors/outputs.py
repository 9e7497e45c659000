"""The files that a model's outputs go to, and their best classes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinfer.errors import InputError, UsageError, listing
from dinfer.ir.graph import Array, TensorInfo
from dinfer.ir.tensorfiles import holds_several
from dinfer.ir.tensorfiles.labels import Labels, best_classes
from dinfer.ir.tensorfiles.shapes import counted

Tops = Mapping[str, Sequence[Sequence[Mapping[str, Any]]]]
"""For each output of scores, for each of its rows, the best classes."""

DEFAULT_TOP = 5
_MOST_ROWS = 1024


class OutputFileList:
    """Output j of iteration k has the file (k * outputs + j) modulo their number.

    A .npz or JSON file can hold all of an iteration's outputs, so a list of those has one an iteration.
    """

    def __init__(self, flag: str, paths: Sequence[str], outputs: Sequence[TensorInfo]) -> None:
        self.paths = list(map(Path, paths))
        self._outputs = outputs
        self._whole_sets = len(self.paths) < len(outputs) and all(map(holds_several, self.paths))
        for iteration in range(len(self.paths)):
            for path, infos in self.of(iteration).items():
                if len(infos) > 1 and not holds_several(path):
                    raise UsageError(
                        f"{flag} needs its own file for each output ({listing(i.name for i in outputs)}), "
                        f"but {path} would have {len(infos)}. Pick outputs with -o, or use a .npz or .json."
                    )

    def of(self, iteration: int) -> dict[Path, list[TensorInfo]]:
        files: dict[Path, list[TensorInfo]] = {}
        for place, info in enumerate(self._outputs if self.paths else ()):
            index = iteration if self._whole_sets else iteration * len(self._outputs) + place
            files.setdefault(self.paths[index % len(self.paths)], []).append(info)
        return files

    def filled(
        self, iteration: int, arrays: Mapping[str, Array]
    ) -> dict[Path, list[tuple[TensorInfo, Array]]]:
        files = self.of(iteration)
        return {path: [(info, arrays[info.name]) for info in infos] for path, infos in files.items()}


def top_classes(
    arrays: Mapping[str, Array], count: int, labels: Sequence[Labels], labels_must_fit: bool
) -> Tops:
    tops, named, sizes = {}, False, []
    for name, array in arrays.items():
        scores = array.reshape([size for size in array.shape if size != 1] or [1])
        if array.dtype.kind in "Ocb" or not 0 < scores.size <= _MOST_ROWS * scores.shape[-1]:
            continue
        sizes.append(f"{name!r} has {scores.shape[-1]:,} classes")
        names = next(filter(None, (each.for_classes(scores.shape[-1]) for each in labels)), {})
        named |= bool(names)
        tops[name] = [
            [{"index": index, "label": names.get(index), "score": _score(row[index])} for index in best]
            for row, best in zip(
                scores.reshape(-1, scores.shape[-1]), best_classes(scores, count).tolist(), strict=True
            )
        ]
    if not tops:
        raise UsageError(f"--top needs an output of scores, with at most {_MOST_ROWS:,} rows; there is none.")
    if labels_must_fit and not named:
        held = counted(len(labels[0].names), "label")
        raise InputError(f"{labels[0].source} has {held}, but {', '.join(sizes[:5])}.")
    return tops


def _score(value: Any) -> float | str:
    number: float = value.item()
    return number if math.isfinite(number) else str(number)
