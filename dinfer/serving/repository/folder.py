"""A folder of models: in Triton's layout, one to a subfolder, or loose."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dinfer.errors import ModelError, UnavailableError, listing
from dinfer.ir.dialects.files import files_of
from dinfer.ir.graph import Graph
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.generation.exports import files_beside
from dinfer.serving.repository.entries import DEEPEST, Configuration, Entry, Kind, Stamp, Version, stamp_of
from dinfer.serving.repository.override import overriding
from dinfer.serving.repository.own_config import OWN_CONFIG, read_own_config, with_named_files
from dinfer.serving.repository.program import SCRIPT
from dinfer.serving.repository.snapshot import Snapshots
from dinfer.serving.repository.triton_config import TRITON_CONFIG, read_message, read_triton_config, stated_in

_SUFFIXES = (".onnx", ".tflite")
_DEEPEST_PACKAGE = 32
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


class Folder:
    """It asks `os.path` about files, since `Path` raises for one that may not be looked at."""

    def __init__(self, path: Path, may_change: bool = False) -> None:
        self._snapshots = Snapshots(may_change)
        self._path = Path(os.path.abspath(path))  # links are kept, as one may be pointed elsewhere later
        self._places: Mapping[str, list[Path]] = {}

    def scan(self) -> Mapping[str, Stamp]:
        try:
            names = os.listdir(self._path)
        except OSError as error:
            raise UnavailableError(f"Cannot read {self._path}: {error.strerror}.") from None
        found = [path for path in _children(self._path) if _is_model_file(path) or _is_model_folder(path)]
        only_versions = bool(found) and all(_is_version(path) and _holds_version(path) for path in found)
        places: dict[str, list[Path]] = {}
        for path in [self._path] if TRITON_CONFIG in names or only_versions else found:
            name = path.name if os.path.isdir(path) else path.stem
            places.setdefault(name.encode(errors="replace").decode(), []).append(path)
        self._places = places
        return {name: frozenset().union(*map(_stamp_of_model, paths)) for name, paths in places.items()}

    def entry(self, name: str, override: str = "") -> Entry:
        path, *others = self._places[name]
        if others:
            raise ModelError(
                f"{listing(each.name for each in (path, *others))} would share one name; rename one."
            )
        if not os.path.isdir(path):
            configuration = Configuration()
            if override:
                configuration = read_message(
                    overriding(ModelConfig(), override, "file"), path.with_suffix(""), "file"
                )
                if configuration.kind != "file":
                    raise ModelError(f"An ensemble needs a folder, but {path} is a file.")
            configuration.folder = path.parent
            read_own_config(_own_config_of(path), configuration)
            return Entry(name, [Version("1", path, stamp_of(_files_of_loose(path)))], configuration)
        unstated = _kind_of_files(path)
        if override:
            configuration = read_message(overriding(stated_in(path), override, unstated), path, unstated)
        else:
            configuration = read_triton_config(path, unstated)
        read_own_config(path / OWN_CONFIG, configuration)
        versions, is_specific = _versions_in(path, configuration), configuration.only_versions is not None
        every = _versions_in(path, replace(configuration, only_versions=None)) if is_specific else ()
        return Entry(name, versions, configuration, [each for each in every if each not in versions])

    def read(self, version: Version) -> Mapping[str, Graph]:
        if isinstance(version.source, Path) and os.path.isdir(version.source):
            names = listing((path.name for path in _children(version.source)), 5)
            raise ModelError(
                f"{version.source} has {names}; expected model.onnx, model.tflite or one other such file."
            )
        return self._snapshots.read(version)

    def reading(self, version: Version) -> contextlib.AbstractContextManager[None]:
        return self._snapshots.reading(version)

    def trust(self, stamp: Stamp) -> None:
        self._snapshots.trust(stamp)

    def contains(self, stamp: Stamp) -> bool:
        root = os.path.realpath(self._path)
        return all(Path(os.path.realpath(path)).is_relative_to(root) for path, *_ in stamp)


def _kind_of_files(path: Path) -> Kind:
    """By its newest version. A script beside a model's file is not run unless the config says so."""
    newest = next(filter(_holds_version, _version_folders(path).values()), None)
    return "python" if newest and not _holds_model(newest) else "file"


def _version_folders(path: Path) -> dict[int, Path]:
    """The newest first."""
    return dict(sorted(((int(x.name), x) for x in _children(path) if _is_version(x)), reverse=True))


def _versions_in(path: Path, configuration: Configuration) -> list[Version]:
    """One with files but no model is listed too, so that it is reported. An empty one is yet to be filled."""
    only, file_name, folders = configuration.only_versions, configuration.file_name, _version_folders(path)
    kind = configuration.kind
    # An ensemble's version folders are empty, so git does not keep them.
    if not folders and (kind == "ensemble" or (kind == "file" and _model_in(path, file_name) != path)):
        folders = {1: path}
    chosen = {str(number): folder for number, folder in folders.items() if only is None or number in only}
    if kind == "ensemble":
        named = [name for check in configuration.checks for name in (check.inputs, check.outputs)]
        versions = [Version(n, folder, stamp_of(folder / x for x in named)) for n, folder in chosen.items()]
    elif kind == "python":
        file_name = file_name or SCRIPT
        shared = stamp_of(_files_in(path, _DEEPEST_PACKAGE, but=folders.values()))
        versions = [
            Version(number, folder / file_name, stamp | shared)
            for number, folder in chosen.items()
            if (stamp := stamp_of(_files_in(folder, _DEEPEST_PACKAGE - 1)))
        ]
    else:
        versions = [
            Version(number, model := _model_in(folder, file_name), stamp | stamp_of(_beside(model, path)))
            for number, folder in chosen.items()
            if (stamp := stamp_of(_files_in(folder, DEEPEST - (folder != path))))
        ]
    if not versions:
        wanted = file_name or "model.onnx or model.tflite"
        which = "" if only is None else f" for the versions {list(only)}"
        raise ModelError(f"{path} has no VERSION/{wanted}{which}, where VERSION is a number such as 1.")
    if absent := sorted(set(only or ()) - {int(version.number) for version in versions}):
        configuration.notes.append(f"Its version_policy names the versions {absent}, which it does not have.")
    return versions


def _model_in(folder: Path, file_name: str | None) -> Path:
    """The folder itself, if it has none or several."""
    for path in [folder / file_name] if file_name else [folder / f"model{suffix}" for suffix in _SUFFIXES]:
        if os.path.isdir(path):  # Triton's way for an ONNX model of several files
            return _only_model_in(path, "model.onnx")
        if file_name or os.path.exists(path):
            return path
    found, inner = _only_model_in(folder), folder / "onnx"  # as the hub's repositories have it
    return _only_model_in(inner, "model.onnx") if found == folder and _holds_model(inner) else found


def _only_model_in(folder: Path, preferred: str = "") -> Path:
    found = [path for path in _children(folder) if _is_model_file(path)]
    found = [path for path in found if path.name == preferred] or found
    return found[0] if len(found) == 1 else folder


def _names_in(folder: Path) -> list[str]:
    """Copying tools give what is not yet whole a hidden name."""
    with contextlib.suppress(OSError, ValueError):
        return sorted(name for name in os.listdir(folder) if name[0] != "." and name != "__pycache__")
    return []


def _children(folder: Path) -> list[Path]:
    return [folder / name for name in _names_in(folder)]


def _files_in(
    folder: Path, levels: int, but: Collection[Path] = (), above: Sequence[str] = ()
) -> Iterator[Path]:
    """Down to this many folders below it. Links may form a ring, so none is followed back up."""
    above = (*above, os.path.realpath(folder))
    for path in _children(folder):
        if not os.path.isdir(path):
            yield from files_of(path) if _is_model_file(path) else [path]
        elif levels and path not in but and not (os.path.islink(path) and _leads_up(path, above)):
            yield from _files_in(path, levels - 1, (), above)


def _leads_up(link: Path, folders: Sequence[str]) -> bool:
    target = os.path.realpath(link)
    return any(Path(folder).is_relative_to(target) for folder in folders)


def _files_of_loose(model: Path) -> list[Path]:
    return [*files_of(model), *_beside(model, model.parent)]


def _beside(model: Path, within: Path) -> list[Path]:
    """A language model's tokenizer and configs."""
    return [file for file in files_beside(model) if file.is_relative_to(within)]


def _stamp_of_model(place: Path) -> Stamp:
    if not os.path.isdir(place):
        return stamp_of([*_files_of_loose(place), *with_named_files(_own_config_of(place))])
    files = list(_files_in(place, DEEPEST))
    if any(file.suffix == ".py" for file in files):
        files = list(_files_in(place, _DEEPEST_PACKAGE))
    empty = (folder for folder in _version_folders(place).values() if not _names_in(folder))
    return stamp_of(files) | {(folder, 0, 0, 0) for folder in empty}  # which are an ensemble's versions


def _own_config_of(model: Path) -> Path:
    own = model.with_name(f"{model.stem}.{OWN_CONFIG}")
    misnamed = own.with_suffix(".yml")  # reading `own` reports it
    return own if os.path.exists(own) or os.path.exists(misnamed) else model.with_name(OWN_CONFIG)


def _is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and os.path.isdir(path)


def _is_model_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and os.path.isfile(path)


def _holds_model(folder: Path) -> bool:
    return os.path.isdir(folder / "model.onnx") or any(map(_is_model_file, _children(folder)))


def _holds_version(folder: Path) -> bool:
    return _holds_model(folder) or os.path.isfile(folder / SCRIPT)


def _is_model_folder(path: Path) -> bool:
    """Or one that was meant to be, such as NAME/v1/model.onnx."""
    return (
        os.path.exists(path / TRITON_CONFIG)
        or _holds_model(path)
        or (_is_version(path) and _holds_version(path))
        or any(_is_version(child) or _holds_model(child) for child in _children(path))
    )
