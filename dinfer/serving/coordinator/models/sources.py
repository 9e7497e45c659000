"""What `dinfer.serve` is given to serve: a model, or a folder of them."""

import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeGuard

from dinfer.backend.registry import check_installed, installed, parse_choices
from dinfer.compiler.network import ModelSource, default_name, label_of
from dinfer.compiler.planner.lineup import AUTO
from dinfer.compiler.planner.planning import check_shapes
from dinfer.errors import ModelError, UsageError, listing
from dinfer.ir.dialects.python import PYTHON
from dinfer.loading import pick_graph
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wire.tls import File
from dinfer.serving.coordinator.placement.resources import resources_by_backend
from dinfer.serving.coordinator.standalone import Remotes
from dinfer.serving.generation.exports import is_export, model_in, name_of_export
from dinfer.serving.generation.reading import check_libraries, read_export
from dinfer.serving.repository import Folder, Repository, SingleModel
from dinfer.serving.repository.own_config import OWN_CONFIG
from dinfer.serving.repository.triton_config import TRITON_CONFIG

logger = logging.getLogger(__name__)


def open_repository(
    source: ModelSource,
    name: str | None,
    signature: str | None,
    plan: File,
    load: LoadSettings,
    remotes: Remotes,
    changes: bool,
    required: Collection[str],
) -> Repository:
    """It finds what mistakes it can before Ray is started. It must have the `required` models."""
    if load.generate and _is_one_export(source):
        name, source = name or name_of_export(source), model_in(source)
    if not _is_folder(source):
        logger.info("Reading %s", label_of(source))
        model = SingleModel(source, name or default_name(source), changes, load.generate)
        _check_present(required, model)
        graph, load = pick_graph(source, model.graphs, signature, load, plan)
        if load.generate:
            check_libraries()
            read_export(source, graph, load)
        check_shapes(graph, load.shapes or {})
        remotes.check_all_used(load.backends)
        resources_by_backend(load.resources, remotes.line_up(graph, load).choices, remotes.workers)
        return model
    if name or signature or plan or load.shapes or load.tuning.samples or load.constraints.pins:
        raise UsageError(
            "A name, signature, shapes, samples, pins or plan is for one model. "
            "In a folder, use its dinfer.yaml."
        )
    named = [choice for choice in parse_choices(load.backends or AUTO) if choice.name != AUTO]
    check_installed(choice.kind for choice in named if choice.name not in remotes.workers)
    kinds = {choice.name: choice.kind for choice in named} or {kind: kind for kind in installed()}
    choices = parse_choices([f"{n}={kind}" for n, kind in ({PYTHON: PYTHON} | kinds).items()], load.options)
    resources_by_backend(load.resources, choices, remotes.workers)
    folder = Folder(Path(source), changes)
    if not folder.scan() and not changes:
        raise ModelError(
            f"{source} has no model: expected NAME/VERSION/model.onnx or model.py, "
            "or .onnx and .tflite files."
        )
    _check_present(required, folder)
    return folder


def named_models(load_model: str | Sequence[str] | None) -> set[str] | None:
    """None is all."""
    given = [load_model] if isinstance(load_model, str) else load_model
    return None if given is None or "*" in given else set(given) - {""}


def _check_present(required: Collection[str], repository: Repository) -> None:
    if required and (absent := sorted(set(required) - (found := repository.scan()).keys())):
        raise UsageError(f"There is no model {listing(absent)} to load; there are {listing(found)}.")


def stem_of(source: ModelSource) -> str:
    return default_name(os.path.abspath(source) if _is_folder(source) else source)


def _is_one_export(source: ModelSource) -> TypeGuard[str | os.PathLike[str]]:
    """One with settings of its own is a repository, or they would not be read."""
    return (
        isinstance(source, str | os.PathLike)
        and is_export(source)
        and not any(os.path.exists(Path(source, name)) for name in (OWN_CONFIG, TRITON_CONFIG))
    )


def _is_folder(source: ModelSource) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)
