"""A model's files on its worker, laid out as in its repository."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from dinfer.backend import BackendError, Graph, write_model
from dinfer.ir.dialects.python import check_location
from dinfer.ir.graph.scratch import scratch_root

# It waits for the end of its input, which comes however this process ends. It is detached, since Ray and
# the server kill all their descendants.
_REMOVER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


class Model(NamedTuple):
    name: str
    version: str
    folder: str
    script: str
    """Relative to the folder."""
    config: str


class ModelFolder:
    """Only this user can read it. It goes with `remove`, or else with this process."""

    def __init__(self, graph: Graph) -> None:
        (layer,) = graph.layers
        version, script, config = (layer.attributes[key] for key in ("version", "script", "config"))
        for location in (layer.name, version, script):
            check_location(location)
        size = sum(weight.length for weight in graph.weights())
        self._root = tempfile.mkdtemp(prefix="dinfer-python-", dir=scratch_root(size))
        self._remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVER, self._root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._remover.wait()
        folder = Path(self._root, "model_repository", layer.name)
        self.model = Model(layer.name, version, str(folder), script, config)
        try:
            write_model(graph, folder)
            if origin := layer.attributes["origin"]:
                _link_the_rest(Path(origin), folder)
        except BaseException as error:
            self.remove()
            if isinstance(error, OSError):
                raise BackendError(
                    f"Cannot write the files of {layer.name!r}, which have {size:,} bytes, to {self._root}: "
                    f"{error.strerror}."
                ) from None
            raise

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        assert self._remover.stdin is not None
        self._remover.stdin.close()


def _link_the_rest(origin: Path, folder: Path) -> None:
    """Scripts also reach for other models, other versions and hidden caches, if this host has them."""
    links = [(origin.parent, folder.parent, name) for name in _names_in(origin.parent)]
    for parent, _, _ in os.walk(folder):
        copy = Path(parent)
        original = origin / copy.relative_to(folder)
        links += [
            (original, copy, name)
            for name in _names_in(original)
            if name.startswith(".") or (copy == folder and name.isdigit())
        ]
    for original, copy, name in links:
        with contextlib.suppress(FileExistsError):
            (copy / name).symlink_to(original / name)


def _names_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []
