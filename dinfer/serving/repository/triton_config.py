"""Triton's config.pbtxt. Each field that is followed is taken out of it, and the rest are named."""

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.text_format import ParseError

from dinfer.errors import ModelError, brief
from dinfer.serving.gateway.catalogue import LabelFile
from dinfer.serving.repository.entries import Configuration, Listed, Listing
from dinfer.serving.repository.fields import (
    take_dtype,
    take_flag,
    take_messages,
    take_number,
    take_numbers,
    take_sizes,
    take_text,
    within,
)
from dinfer.serving.repository.sequence_config import take_controls, take_states
from dinfer.serving.repository.text_files import read_text
from dinfer.serving.repository.text_format import Fields, parse_fields
from dinfer.serving.repository.unsupported import refuse_unsupported

TRITON_CONFIG = "config.pbtxt"

_ENGINES = ("", "onnxruntime", "onnxruntime_onnx", "onnx_onnxv1", "tflite", "armnn_tflite", "dinfer")
# Their clients expect more than any model file that lies in their folder does.
_PROGRAMS = ("ensemble", "python", "dali", "vllm")
_MOST_INSTANCES = 1024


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
    if (name := take_text(config, "name")) and name != folder.name:
        into.notes.append(f"{TRITON_CONFIG} calls it {name[:200]!r}, but its folder's name is used.")
    for key in ("platform", "backend"):
        if (engine := take_text(config, key)) in _PROGRAMS:
            raise ModelError(f"{folder} needs Triton's {key} {engine!r}; only ONNX and TFLite files are run.")
        if engine not in _ENGINES:
            into.notes.append(f"Its {key} {engine[:80]!r} is not used: dinfer's own backends run its file.")
    if file_name := take_text(config, "default_model_filename"):
        into.file_name = within(file_name)
    for parameter in take_messages(config, "parameters"):
        values = [take_text(value, "string_value") for value in take_messages(parameter, "value")]
        into.policy.setdefault("parameters", {})[take_text(parameter, "key")] = "".join(values[-1:])
    refuse_unsupported(config, folder, "file")
    into.listing = Listing(
        [_follow_tensor(each, "input", folder, into) for each in take_messages(config, "input")],
        [_follow_tensor(each, "output", folder, into) for each in take_messages(config, "output")],
        take_number(config, "max_batch_size"),
        take_states(config, folder),
        take_controls(config),
    )
    _follow_scheduling(config, into)
    _follow_versions(config, into)
    if groups := take_messages(config, "instance_group"):
        into.load["replicas"] = sum(take_number(group, "count") or 1 for group in groups)
        if into.load["replicas"] > _MOST_INSTANCES:
            raise ValueError(f"it asks for over {_MOST_INSTANCES} instances")
    for group in groups:
        group.pop("name", None)
        if group.get("kind") in (["KIND_CPU"], ["KIND_AUTO"]):
            del group["kind"]


def _follow_tensor(tensor: Fields, kind: str, folder: Path, into: Configuration) -> Listed:
    name = take_text(tensor, "name")
    if layout := take_text(tensor, "format"):
        if layout not in ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"):
            raise ValueError(f"the format {layout!r} is unknown")
        into.policy.setdefault("input_formats", {})[name] = layout
    if file_name := take_text(tensor, "label_filename"):
        text = read_text(folder / within(file_name)).replace("\r\n", "\n").removesuffix("\n")
        into.policy.setdefault("labels", {})[name] = LabelFile(file_name, tuple(text.split("\n")))
    if not name:
        raise ValueError(f"an {kind} has no name")
    dtype = take_dtype(tensor, name)
    dims = inner = take_sizes(tensor, "dims") if "dims" in tensor else None
    for reshape in take_messages(tensor, "reshape"):
        if dims is None:
            raise ValueError(f"{name[:200]!r} has a reshape but no dims")
        inner = take_sizes(reshape, "shape")
    return Listed(name, dtype, dims, inner, kind == "input" and take_flag(tensor, "optional"))


def _follow_scheduling(config: Fields, into: Configuration) -> None:
    into.policy["timeout_limits"] = "nothing"
    for batching in take_messages(config, "dynamic_batching"):
        into.policy["batch_delay"] = take_number(batching, "max_queue_delay_microseconds") / 1e6
        into.policy["preferred_batches"] = take_numbers(batching, "preferred_batch_size")
        into.policy["default_priority"] = take_number(batching, "default_priority_level")
        batching.pop("priority_levels", None)  # there are as many as clients use
        for queue in take_messages(batching, "default_queue_policy"):
            if queue.get("timeout_action", ["REJECT"]) == ["REJECT"]:
                queue.pop("timeout_action", None)
                into.policy["default_timeout"] = (
                    take_number(queue, "default_timeout_microseconds") / 1e6 or None
                )
                if take_flag(queue, "allow_timeout_override"):
                    into.policy["timeout_limits"] = "queue"
    for sequences in take_messages(config, "sequence_batching"):
        if idle := take_number(sequences, "max_sequence_idle_microseconds"):
            into.policy["sequence_timeout"] = idle / 1e6


def _follow_versions(config: Fields, into: Configuration) -> None:
    for policy in take_messages(config, "version_policy"):
        for latest in take_messages(policy, "latest"):
            into.newest = take_number(latest, "num_versions") or 1
        if take_messages(policy, "all"):
            into.newest = None
        for specific in take_messages(policy, "specific"):
            into.newest, into.only_versions = None, take_numbers(specific, "versions")


def _leaves(fields: Fields, prefix: str = "") -> Iterator[str]:
    for key, values in fields.items():
        for value in values:
            if isinstance(value, dict) and "" in value:
                yield from _leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key
