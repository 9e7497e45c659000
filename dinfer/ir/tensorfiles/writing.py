"""Tensors to files, in the format that each extension names. Any other extension gets text."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from dinfer.errors import Error, UsageError
from dinfer.ir.graph import Array, TensorInfo
from dinfer.ir.tensorfiles.images import IMAGE_SUFFIXES
from dinfer.ir.tensorfiles.json_files import write_json
from dinfer.ir.tensorfiles.npy import write_npy, write_npz
from dinfer.ir.tensorfiles.tensor_proto import write_pb
from dinfer.ir.tensorfiles.text_writer import write_csv, write_text
from dinfer.ir.tensorfiles.values import BadFile

Tensors = Sequence[tuple[TensorInfo, Array]]
Writer = Callable[[IO[bytes]], object]


def holds_several(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".json")


def check_writable(paths: Iterable[Path]) -> None:
    """So that a wrong path is found before the work, not after it."""
    for path in paths:
        folder = Path(os.path.realpath(path)).parent
        if os.path.isdir(path):
            raise Error(f"Cannot write {path}: it is a folder.")
        if path.suffix.lower() in IMAGE_SUFFIXES:
            raise UsageError(f"Cannot write {path} as an image; use .npy, .npz, .json, .pb, .bin or text.")
        if not _is_stream(path) and not os.path.isdir(folder):
            raise Error(f"Cannot write {path}: there is no folder {path.parent}.")
        needed = [path] if _is_stream(path) else [folder, path] if os.path.exists(path) else [folder]
        if not all(os.access(each, os.W_OK) for each in needed):
            raise Error(f"Cannot write {path}: Permission denied.")


def write_tensors(files: Mapping[Path, Tensors]) -> None:
    """All the files or none. Only one that `holds_several` may get more than one tensor."""
    replace_files({path: tensor_writer(path, tensors) for path, tensors in files.items()})


def tensor_writer(path: Path, tensors: Tensors) -> Writer:
    return partial(_write, path.suffix.lower(), tensors)


def replace_files(writers: Mapping[Path, Writer]) -> None:
    """Files are replaced only once all have been written, so a failure leaves the old ones as they were."""
    check_writable(writers)
    drafts: dict[Path, Path] = {}
    try:
        for path, write in writers.items():
            if not _is_stream(path):
                drafts[path] = path.resolve().with_name(f".dinfer-{secrets.token_hex(8)}")
            with drafts.get(path, path).open("wb" if path in drafts else "ab") as file:
                write(file)
            if path in drafts and path.exists():
                shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from error
    except BadFile as error:
        raise Error(f"{path} {error}.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return str(path) in ("/dev/stdout", "/dev/stderr") or (os.path.exists(path) and not os.path.isfile(path))


def _write(suffix: str, tensors: Tensors, file: IO[bytes]) -> None:
    if suffix in (".npz", ".json"):
        write = write_npz if suffix == ".npz" else write_json
        write(file, {info.name: array for info, array in tensors})
        return
    ((info, array),) = tensors
    if suffix == ".npy":
        write_npy(file, array)
    elif suffix == ".pb":
        write_pb(file, info.name, array)
    elif suffix == ".csv":
        write_csv(file, array)
    elif suffix not in (".bin", ".raw"):
        write_text(file, info, array)
    elif array.dtype.hasobject:
        raise BadFile("cannot hold strings; write .json or .txt")
    else:
        file.write(array.tobytes())
