"""A model's dinfer.yaml."""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml

from dinfer.errors import ModelError, brief
from dinfer.options.declaring import declared
from dinfer.options.kinds import Unsuited
from dinfer.options.model import ModelOptions, SchedulingOptions
from dinfer.runtime.load_settings import replica_range
from dinfer.serving.repository.entries import KINDS, Configuration, stamp_of
from dinfer.serving.repository.text_files import read_text

OWN_CONFIG = "dinfer.yaml"
FORMAT_VERSION = 1

_FILE_NAME = re.compile(r"[^./\0][^/\0]*")  # hidden files are no part of a repository
_KINDS = {name: option.kind for name, option in declared(ModelOptions).items() if option.kind.in_yaml}
_KEYS = ("format_version", *_KINDS)
_APPLICABLE = {
    "file": tuple(key for key in _KINDS if key != "environment"),
    "python": ("environment", "replicas", "resources", "sequence_timeout", "max_sequences"),
    "ensemble": ("sequence_timeout", "max_sequences"),
}


def read_own_config(path: Path, into: Configuration) -> None:
    if not path.exists():
        if (misnamed := path.with_suffix(".yml")).exists():
            raise ModelError(f"{misnamed} would not be read; rename it to {path.name}.")
        return
    values = {key: _value(path, key, value) for key, value in _parse(path).items()}
    values.pop("format_version", None)
    if unfit := [key for key in values if key not in _APPLICABLE[into.kind]]:
        keys = ", ".join(_APPLICABLE[into.kind])
        raise ModelError(
            f"In {path}, {unfit[0]} does not apply to {KINDS[into.kind]}, whose keys are {keys}."
        )
    into.policy.update((key, values.pop(key)) for key in SchedulingOptions.among(values))
    into.load.update(values)
    if "replicas" in values:
        into.load.update(replica_range(values["replicas"]))
    if "plan" in values:
        into.load["plan"] = path.with_name(values["plan"])
        into.stamp = stamp_of([into.load["plan"]])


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
        return _KINDS[key].read_yaml(value) if key in _KINDS else value
    except Unsuited as problem:
        raise ModelError(f"In {path}, {key} must be {problem}.") from None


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
