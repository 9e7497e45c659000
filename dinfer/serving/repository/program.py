"""A Python model in a repository: the config that its script is given, and the files that go with it."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from dinfer.errors import ModelError
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig, ModelInstanceGroup
from dinfer.serving.repository.entries import Configuration, Version

SCRIPT = "model.py"
PACKED_ENVIRONMENT = "EXECUTION_ENV_PATH"

_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"
_IDLE_MICROSECONDS = 1_000_000
_LARGEST_HIDDEN_BYTES = 1 << 20  # a larger file is likely to be a copy under way


def normalized(stated: ModelConfig, name: str) -> ModelConfig:
    """With what Triton fills in for a model of any kind."""
    config = ModelConfig()
    config.CopyFrom(stated)
    config.name = name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    sequences, most = config.sequence_batching, [config.max_batch_size] * bool(config.max_batch_size)
    if config.HasField("dynamic_batching") and not config.dynamic_batching.preferred_batch_size:
        config.dynamic_batching.preferred_batch_size.extend(most)
    if sequences.HasField("oldest") and not sequences.oldest.preferred_batch_size:
        sequences.oldest.preferred_batch_size.extend(most)
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = _IDLE_MICROSECONDS
    return config


def wants_a_gpu(configuration: Configuration) -> bool:
    return any(
        group.kind == ModelInstanceGroup.KIND_GPU
        or (group.kind == ModelInstanceGroup.KIND_AUTO and group.gpus)
        for group in configuration.stated.instance_group
    )


def script_config(configuration: Configuration, name: str, instances: int, on_a_gpu: bool) -> ModelConfig:
    """As Triton gives it to `auto_complete_config`, but true of the instances that dinfer starts."""
    config = normalized(configuration.stated, name)
    config.platform, config.backend = "", "python"
    config.default_model_filename = configuration.file_name or SCRIPT
    for buffer in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(buffer):
            getattr(config.optimization, buffer).enable = True
    if config.HasField("sequence_batching") and (seconds := configuration.policy.get("sequence_timeout")):
        config.sequence_batching.max_sequence_idle_microseconds = round(seconds * 1e6)
    if sum(group.count or 1 for group in config.instance_group) != instances:
        config.ClearField("instance_group")
        config.instance_group.add(name=name, count=instances)
    for index, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{name}_{index}", group.count or 1
        if group.kind != ModelInstanceGroup.KIND_MODEL:
            group.kind = ModelInstanceGroup.KIND_GPU if on_a_gpu else ModelInstanceGroup.KIND_CPU
            group.gpus[:] = [0] * on_a_gpu  # Ray shows a worker only its own
    return config


def check_environment(configuration: Configuration, is_chosen: bool) -> list[str]:
    """Gives notes. In the server's own Python, a script that names another could give other answers."""
    if PACKED_ENVIRONMENT not in configuration.stated.parameters:
        return []
    if not is_chosen:
        raise ModelError(
            f"The config of {configuration.folder} has an {PACKED_ENVIRONMENT}, which dinfer does not "
            "unpack. Install those packages in an environment and name it with `environment` in dinfer.yaml, "
            "or remove the parameter to use the server's own packages."
        )
    return [f"It runs in the environment that is named for it, and not in its {PACKED_ENVIRONMENT}."]


def shipped_files(configuration: Configuration, version: Version) -> dict[str, Path]:
    """By their paths in the model's folder. A packed environment is left behind."""
    folder, packed = configuration.folder, configuration.policy.get("parameters", {}).get(PACKED_ENVIRONMENT)
    left = packed and Path(packed.replace(_MODEL_FOLDER, str(folder)))
    paths = {Path(os.path.normpath(path)) for path, *_ in version.stamp}
    files = {path for path in paths if path.is_relative_to(folder) and os.path.isfile(path)}
    parents = {parent for file in files for parent in file.parents if parent.is_relative_to(folder)}
    files.update(path for parent in parents for path in _unwatched(parent, parents, folder))
    return {
        path.relative_to(folder).as_posix(): path
        for path in sorted(files)
        if not (left and path.is_relative_to(left))
    }


def _unwatched(parent: Path, parents: Collection[Path], folder: Path) -> Iterator[Path]:
    """What a version's stamp leaves out and its script may count on: a .env, or a folder to write to."""
    for name in os.listdir(parent) if os.access(parent, os.R_OK) else ():
        path = parent / name
        if name.startswith("."):
            is_own = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if is_own and is_readable and os.path.getsize(path) <= _LARGEST_HIDDEN_BYTES:
                yield path
        elif path in parents or name == "__pycache__" or (parent == folder and name.isdigit()):
            continue
        elif os.path.isdir(path) and not os.path.islink(path):
            yield path
            yield from _unwatched(path, parents, folder)
