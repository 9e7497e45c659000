"""A model's dinfer.yaml."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dinfer.compiler.planner.settings import GOALS
from dinfer.errors import ModelError, brief
from dinfer.formatting import parse_size
from dinfer.runtime.load_settings import replica_range
from dinfer.serving.repository.entries import Configuration, stamp_of
from dinfer.serving.repository.text_files import read_text

OWN_CONFIG = "dinfer.yaml"
FORMAT_VERSION = 1

_FILE_NAME = re.compile(r"[^./\0][^/\0]*")  # hidden files are no part of a repository


class _Kind(NamedTuple):
    description: str
    admits: Callable[[Any], bool]


def _list_of(kind: type, value: Any) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def _mapping_of(admits: Callable[[Any], bool], value: Any) -> bool:
    return type(value) is dict and all(type(key) is str and admits(item) for key, item in value.items())


def _is_option(value: Any) -> bool:
    return isinstance(value, str | int | float) or _list_of(str, value)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e9


_COUNT = _Kind("a whole number of 1 or more", lambda value: type(value) is int and 0 < value < 2**31)
_SWITCH = _Kind("true or false", lambda value: type(value) is bool)
_LOAD = {
    "backends": _Kind("a list of names", lambda value: type(value) is str or _list_of(str, value)),
    "options": _Kind(
        "a mapping such as {mock.layer_ms: 5}",
        lambda value: _mapping_of(lambda item: _is_option(item) or _mapping_of(_is_option, item), value),
    ),
    "stages": _COUNT,
    "replicas": _Kind(
        "a number, or the least and the most as in [1, 4]",
        lambda value: _COUNT.admits(value) or (_list_of(int, value) and len(value) == 2),
    ),
    "threads": _COUNT,
    "shapes": _Kind(
        "a mapping such as {input: [1, 128]}",
        lambda value: _mapping_of(lambda item: _list_of(int, item), value),
    ),
    "signature": _Kind("a name", lambda value: type(value) is str),
    "optimize": _SWITCH,
    "fp16": _SWITCH,
    "fallback": _SWITCH,
    "pins": _Kind(
        "a mapping such as {'conv*': mock}", lambda value: _mapping_of(lambda item: type(item) is str, value)
    ),
    "keep_slivers": _SWITCH,
    "max_partitions": _COUNT,
    "worker_memory": _Kind(
        "a size such as 2GiB", lambda value: type(value) is str or (type(value) is int and value > 0)
    ),
    "resources": _Kind("a mapping such as {mock.npu: 1}", lambda value: _mapping_of(_is_amount, value)),
    "plan": _Kind(
        "the name of a file beside it", lambda value: type(value) is str and bool(_FILE_NAME.fullmatch(value))
    ),
}
_TUNING = {
    "goal": _Kind("latency or throughput", lambda value: value in GOALS),
    "tune_seconds": _Kind("seconds, 0 or more", _is_amount),
    "tolerance": _Kind("a share of an output's peak", _is_amount),
}
_POLICY = {
    "max_batch": _COUNT,
    "batch_delay": _Kind(
        "seconds, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < 1e6
    ),
    "sequence_timeout": _Kind(
        "seconds, over 0", lambda value: type(value) in (int, float) and 0 < value < 1e9
    ),
    "max_sequences": _COUNT,
}
_KEYS = {
    "format_version": _Kind(f"{FORMAT_VERSION}, in this release", lambda value: value == FORMAT_VERSION),
    **_LOAD,
    **_TUNING,
    **_POLICY,
}


def read_own_config(path: Path, into: Configuration) -> None:
    if not path.exists():
        if (misnamed := path.with_suffix(".yml")).exists():
            raise ModelError(f"{misnamed} would not be read; rename it to {path.name}.")
        return
    settings = _parse(path)
    for key, value in settings.items():
        if key not in _KEYS:
            close = "".join(
                f" (did you mean {each!r}?)" for each in difflib.get_close_matches(str(key), _KEYS, 1)
            )
            raise ModelError(
                f"{path} has the unknown key {brief(key, 80)!r}{close}; its keys are {', '.join(_KEYS)}."
            )
        if not _KEYS[key].admits(value):
            given = repr(value)[:80] if isinstance(value, str | int | float | None) else "what it has"
            raise ModelError(f"In {path}, {key} must be {_KEYS[key].description}, not {given}.")
    if "options" in settings:
        settings["options"] = _flat(settings["options"])
    into.load.update((key, value) for key, value in settings.items() if key in _LOAD)
    if "replicas" in settings:
        into.load.update(replica_range(settings["replicas"]))
    if "plan" in settings:
        into.load["plan"] = path.with_name(settings["plan"])
        into.stamp = stamp_of([into.load["plan"]])
    if isinstance(size := settings.get("worker_memory"), str):
        into.load["worker_memory"] = parse_size(size)
    if tuning := {key.removeprefix("tune_"): value for key, value in settings.items() if key in _TUNING}:
        into.load["tuning"] = tuning
    into.policy.update((key, value) for key, value in settings.items() if key in _POLICY)


def _parse(path: Path) -> dict[Any, Any]:
    text = read_text(path)
    try:
        settings, node = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ModelError(f"{path} is not valid YAML: {brief(error, 300)}") from None
    if not isinstance(settings, dict | None):
        raise ModelError(f"{path} must be a mapping, such as `replicas: 2`.")
    keys = [key.value for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
    if twice := [key for key in keys if keys.count(key) > 1]:  # YAML would keep the last in silence
        raise ModelError(f"{path} has the key {twice[0]!r} twice.")
    return settings or {}


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """`mock: {layer_ms: 5}` is as good as `mock.layer_ms: 5`."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        flat |= (
            {f"{key}.{inner}": item for inner, item in value.items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat
