"""A folder of models: in Triton's layout, one to a subfolder, or loose."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from dinfer.errors import ModelError, UnavailableError, listing
from dinfer.graph import Graph
from dinfer.repository.entries import Configuration, Entry, Stamp, Version, stamp_of
from dinfer.repository.own_config import OWN_CONFIG, read_own_config
from dinfer.repository.snapshot import read_snapshot
from dinfer.repository.triton_config import TRITON_CONFIG, read_triton_config

_SUFFIXES = (".onnx", ".tflite")
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_DEEPEST = 3


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._places: Mapping[str, list[Path]] = {}

    def scan(self) -> Mapping[str, Stamp]:
        try:
            os.listdir(self._path)
        except OSError as error:
            raise UnavailableError(f"Cannot read {self._path}: {error.strerror}.") from None
        places: dict[str, list[Path]] = {}
        is_one_model = (self._path / TRITON_CONFIG).exists() or any(
            map(_model_files, _version_folders(self._path))
        )
        for path in [self._path.resolve()] if is_one_model else _children(self._path):
            if _is_model_folder(path) or _is_model_file(path):
                name = path.name if path.is_dir() else path.stem
                places.setdefault(name.encode(errors="replace").decode(), []).append(path)
        self._places = places
        return {
            name: stamp_of(file for path in paths for file in _files_of(path))
            for name, paths in places.items()
        }

    def entry(self, name: str) -> Entry:
        path, *others = self._places[name]
        if others:
            raise ModelError(
                f"{listing(each.name for each in (path, *others))} would share one name; rename one."
            )
        configuration = Configuration()
        if not path.is_dir():
            read_own_config(_own_config_of(path), configuration)
            return Entry(name, [Version("1", path, stamp_of(with_companions(path)))], configuration)
        read_triton_config(path / TRITON_CONFIG, configuration)
        read_own_config(path / OWN_CONFIG, configuration)
        only = configuration.only_versions
        folders = {int(folder.name): folder for folder in _version_folders(path)} or {1: path}
        versions = [
            Version(
                str(number),
                source,
                stamp_of(_files_in(folder) if folder != path else with_companions(source)),
            )
            for number, folder in sorted(folders.items(), reverse=True)
            if (only is None or number in only) and (source := _model_in(folder, configuration.file_name))
        ]
        if not versions:
            wanted = configuration.file_name or "model.onnx or model.tflite"
            which = "" if only is None else f" for the versions {list(only)}"
            raise ModelError(f"{path} has no VERSION/{wanted}{which}.")
        return Entry(name, versions, configuration)

    def read(self, version: Version) -> Mapping[str, Graph]:
        return read_snapshot(version)

    def contains(self, stamp: Stamp) -> bool:
        return all(path.resolve().is_relative_to(self._path.resolve()) for path, *_ in stamp)


def with_companions(model: Path) -> list[Path]:
    """A loose file, and those that are named as its external data usually is."""
    prefixes = (model.name, f"{model.stem}.data", f"{model.stem}.bin")
    return [path for path in _children(model.parent) if path.name.startswith(prefixes)]


def _children(folder: Path) -> list[Path]:
    """Copying tools give what is not yet whole a hidden name."""
    with contextlib.suppress(OSError):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return []


def _files_in(folder: Path, depth: int = 0) -> Iterator[Path]:
    for path in _children(folder):
        if not os.path.isdir(path):
            yield path
        elif depth < _DEEPEST:  # links may form a ring
            yield from _files_in(path, depth + 1)


def _files_of(place: Path) -> list[Path]:
    return list(_files_in(place)) if place.is_dir() else [*with_companions(place), _own_config_of(place)]


def _own_config_of(model: Path) -> Path:
    own = model.with_name(f"{model.stem}.{OWN_CONFIG}")
    return own if own.exists() else model.with_name(OWN_CONFIG)


def _version_folders(folder: Path) -> list[Path]:
    return [path for path in _children(folder) if _VERSION.fullmatch(path.name) and os.path.isdir(path)]


def _is_model_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and os.path.isfile(path)


def _is_model_folder(path: Path) -> bool:
    return bool(os.path.exists(path / TRITON_CONFIG) or _version_folders(path) or _model_files(path))


def _model_files(folder: Path) -> list[Path]:
    return list(filter(_is_model_file, _children(folder)))


def _model_in(folder: Path, file_name: str | None) -> Path | None:
    for name in [file_name] if file_name else [f"model{suffix}" for suffix in _SUFFIXES]:
        if os.path.isdir(folder / name):  # Triton's way for an ONNX model of several files
            return _model_in(folder / name, None) if folder.name != name else None
        if os.path.exists(folder / name):
            return folder / name
    found = [] if file_name else _model_files(folder)
    if len(found) > 1:
        raise ModelError(
            f"{folder} has several models ({listing((path.name for path in found), 3)}); expected one."
        )
    return found[0] if found else None
