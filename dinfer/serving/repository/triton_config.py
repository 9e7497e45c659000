"""Triton's config.pbtxt. Each field that is followed is taken out of it, and the rest are named."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.text_format import ParseError

from dinfer.errors import ModelError, brief
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.gateway.catalogue import LabelFile, Step
from dinfer.serving.repository.config_message import from_fields, to_text
from dinfer.serving.repository.entries import Configuration, Kind, Listed, Listing, stamp_of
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
from dinfer.serving.repository.trial_files import warm_up_files
from dinfer.serving.repository.unsupported import refuse_unsupported

TRITON_CONFIG = "config.pbtxt"

_ENGINES = ("", "onnxruntime", "onnxruntime_onnx", "onnx_onnxv1", "tflite", "armnn_tflite", "dinfer")
# Their clients expect more than any model file that lies in their folder does.
_UNSUPPORTED = ("dali", "vllm")
_MOST_INSTANCES = 1024


def read_triton_config(folder: Path, unstated: Kind) -> Configuration:
    """`unstated` is the kind of model that the folder's files suggest."""
    if not os.path.lexists(path := folder / TRITON_CONFIG):
        return Configuration(kind=unstated, folder=folder)
    with _reporting(path):
        return _read(read_text(path), folder, unstated)


def read_message(config: ModelConfig, folder: Path, unstated: Kind) -> Configuration:
    """For one that has come as JSON, from a client or from a Python model."""
    with _reporting(f"The config of {folder.name!r}"):
        return _read(to_text(config), folder, unstated)


def stated_in(folder: Path) -> ModelConfig:
    """Its config.pbtxt, which dinfer need not be able to follow."""
    with _reporting(path := folder / TRITON_CONFIG):
        return from_fields(parse_fields(read_text(path) if os.path.lexists(path) else ""))


def kind_of(config: ModelConfig, unstated: Kind) -> Kind:
    engines, file_name = (config.platform, config.backend), config.default_model_filename
    if "ensemble" in engines or config.HasField("ensemble_scheduling"):
        return "ensemble"
    if "python" in engines or (file_name.endswith(".py") and not any(engines)):
        return "python"
    return "file" if any(engines) or file_name else unstated


@contextlib.contextmanager
def _reporting(source: object) -> Iterator[None]:
    try:
        yield
    except (ParseError, ValueError) as error:
        raise ModelError(f"{source} is invalid: {brief(error, 300).rstrip('.')}.") from None


def _read(text: str, folder: Path, unstated: Kind) -> Configuration:
    config = parse_fields(text)
    whole = copy.deepcopy(config)
    naming = ("platform", "backend", "default_model_filename", "ensemble_scheduling")
    kind = kind_of(from_fields({key: config[key] for key in naming if key in config}), unstated)
    into = Configuration(kind=kind, folder=folder)
    _follow(config, folder, into)
    into.stated = from_fields(whole)
    into.stamp = stamp_of(folder / name for name in warm_up_files(into.stated))
    config.pop("model_warmup", None)  # it is read with each version
    if ignored := list(dict.fromkeys(_leaves(config))):
        into.notes.append(f"Ignored in {TRITON_CONFIG}: {brief(', '.join(ignored))}.")
    return into


def _follow(config: Fields, folder: Path, into: Configuration) -> None:
    if (name := take_text(config, "name")) and name != folder.name:
        into.notes.append(f"{TRITON_CONFIG} calls it {name[:200]!r}, but its folder's name is used.")
    for key in ("platform", "backend"):
        if (engine := take_text(config, key)) in _UNSUPPORTED:
            raise ModelError(f"{folder} needs Triton's {key} {engine!r}, which dinfer does not have.")
        if engine not in (*_ENGINES, into.kind):
            into.notes.append(f"Its {key} {engine[:80]!r} is not used: dinfer's own backends run its file.")
    if file_name := take_text(config, "default_model_filename"):
        into.file_name = within(file_name)
    for parameter in take_messages(config, "parameters"):
        values = [take_text(value, "string_value") for value in take_messages(parameter, "value")]
        into.policy.setdefault("parameters", {})[take_text(parameter, "key")] = "".join(values[-1:])
    refuse_unsupported(config, folder, into.kind)
    into.listing = Listing(
        [_follow_tensor(each, "input", folder, into) for each in take_messages(config, "input")],
        [_follow_tensor(each, "output", folder, into) for each in take_messages(config, "output")],
        take_number(config, "max_batch_size"),
        take_states(config, folder),
        take_controls(config),
    )
    _follow_scheduling(config, into)
    _follow_versions(config, into)
    if into.kind == "ensemble":
        _follow_ensemble(config, into)
        return
    if into.kind == "python":
        _follow_program(config, into)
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


def _follow_program(config: Fields, into: Configuration) -> None:
    """Its worker follows most of these, from the config as a whole."""
    for policy in take_messages(config, "model_transaction_policy"):
        into.policy["decoupled"] = take_flag(policy, "decoupled")
    for tensor in take_messages(config, "input"):
        tensor.pop("allow_ragged_batch", None)
    for group in take_messages(config, "instance_group"):
        group.pop("kind", None)
    for sequences in take_messages(config, "sequence_batching"):
        for strategy in (*take_messages(sequences, "direct"), *take_messages(sequences, "oldest")):
            for key in ("max_queue_delay_microseconds", "max_candidate_sequences", "preferred_batch_size"):
                strategy.pop(key, None)


def _follow_ensemble(config: Fields, into: Configuration) -> None:
    def tensors(step: Fields, key: str) -> dict[str, str]:
        return {take_text(each, "key"): take_text(each, "value") for each in take_messages(step, key)}

    if "dynamic_batching" in config or "sequence_batching" in config:
        raise ValueError("an ensemble has no batching of its own; its steps' models have theirs")
    config.pop("model_transaction_policy", None)  # its steps settle that
    steps: list[Step] = []
    for scheduling in take_messages(config, "ensemble_scheduling"):
        for each in take_messages(scheduling, "step"):
            number, *_ = take_sizes(each, "model_version") or (0,)
            version = "" if number is None else str(number)
            maps = tensors(each, "input_map"), tensors(each, "output_map")
            steps.append(Step(take_text(each, "model_name"), version, *maps))
            if not (steps[-1].model and all(maps)):
                raise ValueError(f"step {len(steps)} needs a model_name, an input_map and an output_map")
    if not steps:
        raise ValueError("an ensemble needs an ensemble_scheduling with at least one step")
    into.policy["steps"] = tuple(steps)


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
