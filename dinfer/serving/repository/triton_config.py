"""Triton's config.pbtxt. Each field that is followed is taken out of it, and the rest are named."""

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.text_format import ParseBool, ParseError

from dinfer.errors import ModelError, brief
from dinfer.runtime.wire.datatypes import CONFIG_TYPES
from dinfer.serving.gateway.catalogue import LabelFile
from dinfer.serving.gateway.contract import Sizes
from dinfer.serving.repository.entries import DEEPEST, Configuration, Listed, Listing
from dinfer.serving.repository.text_files import read_text
from dinfer.serving.repository.text_format import Fields, parse_fields

TRITON_CONFIG = "config.pbtxt"

_ENGINES = ("", "onnxruntime", "onnxruntime_onnx", "onnx_onnxv1", "tflite", "armnn_tflite", "dinfer")
# Their clients expect more than any model file that lies in their folder does.
_PROGRAMS = ("ensemble", "python", "dali", "vllm")
_MOST_INSTANCES = 1024
_DTYPES = {name: dtype for dtype, name in CONFIG_TYPES.items()}


def read_triton_config(path: Path, into: Configuration) -> None:
    if not os.path.lexists(path):
        return
    try:
        config = parse_fields(read_text(path))
        _follow(config, path.parent, into)
    except (ParseError, ValueError) as error:
        raise ModelError(f"{path} is invalid: {brief(error, 300).rstrip('.')}.") from None
    if ignored := list(dict.fromkeys(_leaves(config))):
        into.notes.append(f"Ignored in {TRITON_CONFIG}: {brief(', '.join(ignored))}.")


def _follow(config: Fields, folder: Path, into: Configuration) -> None:
    if (name := _text(config, "name")) and name != folder.name:
        into.notes.append(f"{TRITON_CONFIG} calls it {name[:200]!r}, but its folder's name is used.")
    for key in ("platform", "backend"):
        if (engine := _text(config, key)) in _PROGRAMS:
            raise ModelError(f"{folder} needs Triton's {key} {engine!r}; only ONNX and TFLite files are run.")
        if engine not in _ENGINES:
            into.notes.append(f"Its {key} {engine[:80]!r} is not used: dinfer's own backends run its file.")
    if file_name := _text(config, "default_model_filename"):
        into.file_name = _within(file_name)
    for parameter in _messages(config, "parameters"):
        values = [_text(value, "string_value") for value in _messages(parameter, "value")]
        into.policy.setdefault("parameters", {})[_text(parameter, "key")] = "".join(values[-1:])
    sequences = _messages(config, "sequence_batching")
    into.listing = Listing(
        [_follow_tensor(each, "input", folder, into) for each in _messages(config, "input")],
        [_follow_tensor(each, "output", folder, into) for each in _messages(config, "output")],
        _number(config, "max_batch_size"),
        any("state" in each or "control_input" in each for each in sequences),
    )
    _follow_scheduling(config, into)
    _follow_versions(config, into)
    if groups := _messages(config, "instance_group"):
        into.load["replicas"] = sum(_number(group, "count") or 1 for group in groups)
        if into.load["replicas"] > _MOST_INSTANCES:
            raise ValueError(f"it asks for over {_MOST_INSTANCES} instances")
    for group in groups:
        group.pop("name", None)
        if group.get("kind") in (["KIND_CPU"], ["KIND_AUTO"]):
            del group["kind"]


def _follow_tensor(tensor: Fields, kind: str, folder: Path, into: Configuration) -> Listed:
    name = _text(tensor, "name")
    if layout := _text(tensor, "format"):
        if layout not in ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"):
            raise ValueError(f"the format {layout!r} is unknown")
        into.policy.setdefault("input_formats", {})[name] = layout
    if file_name := _text(tensor, "label_filename"):
        text = read_text(folder / _within(file_name)).replace("\r\n", "\n").removesuffix("\n")
        into.policy.setdefault("labels", {})[name] = LabelFile(file_name, tuple(text.split("\n")))
    if not name:
        raise ValueError(f"an {kind} has no name")
    data_type = _text(tensor, "data_type")
    if data_type and data_type not in _DTYPES:
        raise ValueError(f"the data_type {data_type[:40]!r} of {name[:200]!r} is unknown")
    dims = inner = _sizes(tensor, "dims") if "dims" in tensor else None
    for reshape in _messages(tensor, "reshape"):
        if dims is None:
            raise ValueError(f"{name[:200]!r} has a reshape but no dims")
        inner = _sizes(reshape, "shape")
    return Listed(name, _DTYPES.get(data_type), dims, inner, kind == "input" and _flag(tensor, "optional"))


def _follow_scheduling(config: Fields, into: Configuration) -> None:
    into.policy["timeout_limits"] = "nothing"
    for batching in _messages(config, "dynamic_batching"):
        into.policy["batch_delay"] = _number(batching, "max_queue_delay_microseconds") / 1e6
        into.policy["preferred_batches"] = _numbers(batching, "preferred_batch_size")
        into.policy["default_priority"] = _number(batching, "default_priority_level")
        batching.pop("priority_levels", None)  # there are as many as clients use
        for queue in _messages(batching, "default_queue_policy"):
            if queue.get("timeout_action", ["REJECT"]) == ["REJECT"]:
                queue.pop("timeout_action", None)
                into.policy["default_timeout"] = _number(queue, "default_timeout_microseconds") / 1e6 or None
                if _flag(queue, "allow_timeout_override"):
                    into.policy["timeout_limits"] = "queue"
    for sequences in _messages(config, "sequence_batching"):
        if idle := _number(sequences, "max_sequence_idle_microseconds"):
            into.policy["sequence_timeout"] = idle / 1e6


def _follow_versions(config: Fields, into: Configuration) -> None:
    for policy in _messages(config, "version_policy"):
        for latest in _messages(policy, "latest"):
            into.newest = _number(latest, "num_versions") or 1
        if _messages(policy, "all"):
            into.newest = None
        for specific in _messages(policy, "specific"):
            into.newest, into.only_versions = None, _numbers(specific, "versions")


def _messages(fields: Fields, key: str) -> list[Fields]:
    messages = [value for value in fields.get(key, ()) if isinstance(value, dict)]
    if len(messages) < len(fields.get(key, ())):
        raise ValueError(f"{key} takes fields in braces")
    for message in messages:
        message.setdefault("", [])  # marks it as read, even if it is empty
    return messages


def _texts(fields: Fields, key: str) -> list[str]:
    values = fields.pop(key, [])
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) < len(values):
        raise ValueError(f"{key} takes a value, not fields")
    return texts


def _text(fields: Fields, key: str) -> str:
    first, *others = _texts(fields, key) or [""]
    if others:
        raise ValueError(f"{key} is given twice")
    return first


def _numbers(fields: Fields, key: str) -> tuple[int, ...]:
    return tuple(_whole(key, text) for text in _texts(fields, key))


def _sizes(fields: Fields, key: str) -> Sizes:
    return tuple(None if text == "-1" else _whole(key, text) for text in _texts(fields, key))


def _flag(fields: Fields, key: str) -> bool:
    return bool(ParseBool(_text(fields, key) or "false"))


def _number(fields: Fields, key: str) -> int:
    return _whole(key, _text(fields, key) or "0")


def _whole(key: str, text: str) -> int:
    most = 2**31 if "size" in key else 2**63
    if not (text.isascii() and text.isdigit() and int(text) < most):
        raise ValueError(f"{key} takes a whole number from 0 to {most - 1}, not {text[:40]!r}")
    return int(text)


def _within(file_name: str) -> str:
    """Only among the files that a scan sees, since those are the ones whose links are checked."""
    parts = Path(file_name).parts
    if Path(file_name).is_absolute() or ".." in parts or "\0" in file_name:
        raise ValueError(f"{file_name!r} is outside the model's folder")
    if not 0 < len(parts) < DEEPEST or any(part.startswith(".") for part in parts):
        raise ValueError(f"{file_name!r} is hidden, or lies too deep in the model's folder")
    return file_name


def _leaves(fields: Fields, prefix: str = "") -> Iterator[str]:
    for key, values in fields.items():
        for value in values:
            if isinstance(value, dict) and "" in value:
                yield from _leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key
