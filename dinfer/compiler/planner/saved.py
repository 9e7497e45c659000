"""A plan's decisions as JSON, to use again with no tuning."""

import hashlib
import json
import re
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from dinfer.backend.registry import option_text
from dinfer.compiler.planner.lineup import AUTO
from dinfer.compiler.planner.plan import Findings, Plan, Stage
from dinfer.errors import ModelError, brief
from dinfer.ir.graph import Graph, MappedFile, Weight
from dinfer.ir.graph.decoder import decoder_of
from dinfer.text import decode_text

FORMAT, FORMAT_VERSION = "dinfer plan", 1

_MAX_BYTES = 256 << 20
_MOST_WORKERS = 4096


@dataclass(frozen=True)
class SavedBackend:
    name: str
    kind: str
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedPartition:
    stage: int
    layers: tuple[str, ...]
    origins: tuple[str, ...] = ()
    """The model's own layers that the optimizer made those from."""


@dataclass(frozen=True, kw_only=True)
class SavedPlan:
    model_sha256: str = ""
    signature: str | None = None
    optimize: bool = True
    fp16: bool = False
    generate: bool = False
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    backends: tuple[SavedBackend, ...]
    stages: tuple[Stage, ...]
    partitions: tuple[SavedPartition, ...]
    notes: tuple[str, ...] = ()
    findings: Findings | None = None

    @classmethod
    def of(cls, plan: Plan, **about_the_model: Any) -> "SavedPlan":
        partitions = []
        for partition in plan.partitions:
            names = tuple(layer.name for layer in partition.subgraph.layers)
            origins = dict.fromkeys(name for layer in partition.subgraph.layers for name in layer.origins)
            partitions.append(SavedPartition(partition.stage, names, tuple(origins)))
        backends = (
            SavedBackend(
                each.name, each.kind, {key: option_text(value) for key, value in each.options.items()}
            )
            for each in plan.backends
        )
        return cls(
            backends=tuple(backends),
            stages=plan.stages,
            partitions=tuple(partitions),
            notes=plan.notes,
            findings=plan.findings,
            generate=decoder_of(plan.graph) is not None,
            **about_the_model,
        )

    def to_json(self) -> str:
        return (
            json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"
        )


def read_plan(path: Path) -> SavedPlan:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES} bytes")
        given = json.loads(decode_text(data, path, ModelError, "Expected a plan from `dinfer plan --out`"))
        if not isinstance(given, dict) or given.pop("format", None) != FORMAT:
            raise ValueError(f"it does not say that its format is {FORMAT!r}")
        if (version := given.pop("format_version", None)) != FORMAT_VERSION:
            raise ModelError(
                f"{path} has the format version {brief(repr(version), 20)}, "
                f"but this dinfer reads up to {FORMAT_VERSION}; upgrade it, or make the plan again."
            )
        saved: SavedPlan = _build(SavedPlan, given, "the plan")
        _check_references(saved)
    except OSError as error:
        raise ModelError(f"Cannot read the plan {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a plan from `dinfer plan --out`: {brief(error, 300)}.") from None
    return saved


def model_sha256(graphs: Collection[Graph]) -> str:
    """That of the file. With external data, that of all its files' hashes in a row, the others' in order."""
    main = next(iter(graphs)).file
    assert main is not None
    sources = (weight.source for graph in graphs for weight in graph.weights())
    files = {source for source in sources if isinstance(source, MappedFile)}
    first, *others = (Weight(f, 0, f.size).digest for f in (main, *(f for f in files if f is not main)))
    return hashlib.sha256("".join([first, *sorted(others)]).encode()).hexdigest() if others else first


def _check_references(saved: SavedPlan) -> None:
    names = [backend.name for backend in saved.backends]
    if not names or len(set(names)) < len(names) or any(stage.backend not in names for stage in saved.stages):
        raise ValueError("each stage's backend must stand once among its backends")
    words = [word for backend in saved.backends for word in (backend.name, backend.kind)]
    if wrong := [
        word for word in words if word == AUTO or not re.fullmatch(r"[^\s,=]([^,=]*[^\s,=])?", word)
    ]:
        raise ValueError(f"{wrong[0]!r} cannot be a backend's name")
    if any(partition.stage >= len(saved.stages) for partition in saved.partitions):
        raise ValueError("a partition names a stage that it lacks")
    if not all(
        0 < (n if n is not None else 1) <= _MOST_WORKERS
        for s in saved.stages
        for n in (s.replicas, s.threads)
    ):
        raise ValueError(f"replicas and threads must be from 1 to {_MOST_WORKERS}")


def _build(kind: Any, value: Any, where: str) -> Any:
    """A value of the annotated type from its JSON. No number is negative, and no key unknown."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(arguments[0], value, where)
    if origin is tuple and type(value) is list:
        return tuple(_build(arguments[0], item, where) for item in value)
    if origin is Mapping and type(value) is dict:
        return {key: _build(arguments[1], item, where) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        known = {each.name: each for each in fields(kind)}
        needed = {name for name, each in known.items() if each.default is each.default_factory is MISSING}
        if wrong := sorted(value.keys() - known.keys() | needed - value.keys()):
            raise ValueError(
                f"{where} {'lacks' if wrong[0] in needed else 'has the unknown key'} {wrong[0]!r}"
            )
        return kind(**{key: _build(known[key].type, item, repr(key)) for key, item in value.items()})
    if type(value) in ((int, float) if kind is float else (kind,)) and (kind is str or 0 <= value < 2**63):
        return value
    raise ValueError(f"{where} has a value of the wrong kind")
