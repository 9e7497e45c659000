"""Finds the files that a model names, and refuses those outside its folder."""

import os
from pathlib import Path

from dinfer.errors import ModelError
from dinfer.ir.dialects import hub

_OUTSIDE = "is outside the model's folder"
_MOST_LINKS = 40  # as in Linux


def check_relative(location: str) -> None:
    if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise ModelError(_OUTSIDE)


def place_of(model: Path, location: str) -> Path:
    """Where the file is, or else where it is first looked for."""
    check_relative(location)
    places = (folder / location for folder in (model.parent, *_folders_of(model)))
    return next(filter(os.path.exists, places), model.parent / location)


def find(model: Path, location: str) -> Path:
    """The file with its links followed. A ModelError has the end of a sentence about it."""
    path, folders = Path(os.path.realpath(place_of(model, location))), _folders_of(model)
    if not any(path.is_relative_to(folder) for folder in (*folders, *hub.blob_stores(folders))):
        raise ModelError(_OUTSIDE)
    if not os.path.isfile(path):
        raise ModelError("is missing from its folder")
    return path


def _folders_of(model: Path) -> list[Path]:
    """Its own and, if it is a link, that of each step on the way to the file."""
    folders = [Path(os.path.realpath(model.parent))]
    while os.path.islink(model) and len(folders) <= _MOST_LINKS:
        model = folders[-1] / os.readlink(model)
        folders.append(Path(os.path.realpath(model.parent)))
    return folders
