"""A model's dinfer.yaml."""

import contextlib
import difflib
import functools
import re
from pathlib import Path
from typing import Any

import yaml

from dinfer.errors import ModelError, brief
from dinfer.options.declaring import declared
from dinfer.options.kinds import Unsuited
from dinfer.options.model import ModelOptions, SchedulingOptions
from dinfer.runtime.load_settings import replica_range
from dinfer.serving.repository.entries import KINDS, Configuration, ListedCheck, Stamp, stamp_of
from dinfer.serving.repository.fields import within
from dinfer.serving.repository.text_files import read_text

OWN_CONFIG = "dinfer.yaml"
FORMAT_VERSION = 1

_FILE_NAME = re.compile(r"[^./\0][^/\0]*")  # hidden files are no part of a repository
_KINDS = {name: option.kind for name, option in declared(ModelOptions).items() if option.kind.in_yaml}
_KEYS = ("format_version", "checks", *_KINDS)
APPLICABLE_KEYS = {
    "file": ("checks", *(key for key in _KINDS if key != "environment")),
    "python": ("environment", "replicas", "resources", "sequence_timeout", "max_sequences", "checks"),
    "ensemble": ("sequence_timeout", "max_sequences", "checks"),
}


def read_own_config(path: Path, into: Configuration) -> None:
    if not path.exists():
        if (misnamed := path.with_suffix(".yml")).exists():
            raise ModelError(f"{misnamed} would not be read; rename it to {path.name}.")
        return
    values = {key: _value(path, key, value) for key, value in _parse(path).items()}
    values.pop("format_version", None)
    if unfit := [key for key in values if key not in APPLICABLE_KEYS[into.kind]]:
        keys = ", ".join(APPLICABLE_KEYS[into.kind])
        raise ModelError(
            f"In {path}, {unfit[0]} does not apply to {KINDS[into.kind]}, whose keys are {keys}."
        )
    into.stamp |= stamp_of(_named(path, values))
    if values.get("checks") == ():
        into.policy["takes_made_up_inputs"] = False
    into.checks = values.pop("checks", ())
    into.policy.update((key, values.pop(key)) for key in SchedulingOptions.among(values))
    into.load.update(values)
    if "replicas" in values:
        into.load.update(replica_range(values["replicas"]))
    if "plan" in values:
        into.load["plan"] = path.with_name(values["plan"])


def with_named_files(path: Path) -> list[Path]:
    """A scan must know them for a loose model, which has no folder of its own."""
    return [path, *_named_in(path, stamp_of([path]))]


@functools.lru_cache(4096)
def _named_in(path: Path, _: Stamp) -> list[Path]:
    with contextlib.suppress(ModelError):  # its load reports that
        return _named(path, {key: _value(path, key, value) for key, value in _parse(path).items()})
    return []


def _named(path: Path, values: dict[str, Any]) -> list[Path]:
    names = [name for check in values.get("checks", ()) for name in (check.inputs, check.outputs)]
    return [path.parent / name for name in (*names, values.get("plan")) if name]


def _value(path: Path, key: Any, value: Any) -> Any:
    if key not in _KEYS:
        close = "".join(
            f" (did you mean {each!r}?)" for each in difflib.get_close_matches(str(key), _KEYS, 1)
        )
        raise ModelError(
            f"{path} has the unknown key {brief(key, 80)!r}{close}; its keys are {', '.join(_KEYS)}."
        )
    try:
        if key == "format_version" and value != FORMAT_VERSION:
            raise Unsuited(f"{FORMAT_VERSION}, in this release", value)
        if key == "plan" and not (isinstance(value, str) and _FILE_NAME.fullmatch(value)):
            raise Unsuited("the name of a file beside it", value)
        if key in ("checks", "tolerance"):
            return _checks(value) if key == "checks" else _share(value)
        return _KINDS[key].read_yaml(value) if key in _KINDS else value
    except Unsuited as problem:
        raise ModelError(f"In {path}, {key} must be {problem}.") from None


def _share(value: Any) -> Any:
    """YAML takes 1e-3 for text, since it has no point."""
    is_number = isinstance(value, str) and re.fullmatch(r"[0-9]+[eE]-?[0-9]+", value)
    return _KINDS["tolerance"].read_yaml(float(value) if is_number else value)


def _checks(value: Any) -> tuple[ListedCheck, ...]:
    def is_check(each: Any) -> bool:
        is_mapping = isinstance(each, dict) and each.keys() <= set(ListedCheck._fields)
        return is_mapping and all(isinstance(each.get(key), str) for key in ("inputs", "outputs"))

    def check(inputs: str, outputs: str, tolerance: Any = None) -> ListedCheck:
        try:
            share = None if tolerance is None else _share(tolerance)
        except Unsuited:
            raise Unsuited("given a tolerance that is a finite number of 0 or more", tolerance) from None
        return ListedCheck(file(inputs), file(outputs), share)

    def file(name: str) -> str:
        try:
            return within(name)
        except ValueError:
            raise Unsuited("of files beside it or one folder down, that are not hidden", name) from None

    if not (isinstance(value, list) and all(map(is_check, value))):
        raise Unsuited("a list of {inputs: FILE, outputs: FILE}, each with an optional tolerance", value)
    return tuple(check(**each) for each in value)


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
