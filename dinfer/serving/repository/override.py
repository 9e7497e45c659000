"""A config that a client sends with a load. It reaches no code and no file that the model's own does not."""

import re
from collections.abc import Iterator

from dinfer.errors import ForbiddenError, InputError, brief
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.repository.config_message import from_json
from dinfer.serving.repository.entries import Kind
from dinfer.serving.repository.program import PACKED_ENVIRONMENT, SCRIPT
from dinfer.serving.repository.triton_config import kind_of

_PLAIN = re.compile(r"(?:[\w ,+\[\]-]|(?<=\d)\.(?=\d))*")  # words, numbers and lists of them
_USUAL_FILES = {"file": ("model.onnx", "model.tflite"), "python": (SCRIPT,), "ensemble": ()}


def overriding(own: ModelConfig, text: str, unstated: Kind) -> ModelConfig:
    """`text` is the client's JSON. What runs the model, and from which file, stays as `own` has it."""
    try:
        given = from_json(text)
    except ValueError as error:
        raise InputError(f"The load's config is invalid: {brief(error, 300).rstrip('.')}.") from None
    kind = kind_of(own, unstated)
    if (wanted := kind_of(given, kind)) != "ensemble":  # which runs nothing of its own folder's
        if wanted != kind:
            raise ForbiddenError("A load's config cannot change what kind of model its folder holds.")
        usual = (own.default_model_filename,) if own.default_model_filename else _USUAL_FILES[kind]
        if given.default_model_filename not in ("", *usual):
            raise ForbiddenError("A load's config cannot name another default_model_filename.")
        given.platform, given.backend = own.platform, own.backend
        given.default_model_filename = own.default_model_filename
    if others := set(_named_files(given)) - set(_named_files(own)):
        raise ForbiddenError(
            f"A load's config cannot name a file, {min(others)[1][:200]!r}, of its own choice."
        )
    if wanted == "python":
        _check_parameters(own, given)
    return given


def _named_files(config: ModelConfig) -> Iterator[tuple[str, str]]:
    yield from (("labels", each.label_filename) for each in config.output if each.label_filename)
    initials = (initial for state in config.sequence_batching.state for initial in state.initial_state)
    yield from (("state", each.data_file) for each in initials if each.data_file)
    inputs = (each for sample in config.model_warmup for each in sample.inputs.values())
    yield from (("warm-up", each.input_data_file) for each in inputs if each.input_data_file)


def _check_parameters(own: ModelConfig, given: ModelConfig) -> None:
    """Scripts open, import and evaluate what their parameters say, and trust it as the operator's."""
    for key, parameter in given.parameters.items():
        is_new = key not in own.parameters or own.parameters[key] != parameter
        if is_new and (key == PACKED_ENVIRONMENT or not _PLAIN.fullmatch(parameter.string_value)):
            raise ForbiddenError(
                f"A load's config cannot set a Python model's parameter {key[:200]!r} to what may be a path "
                "or code. Use plain words and numbers, or change its config.pbtxt."
            )
    if PACKED_ENVIRONMENT in own.parameters:
        given.parameters[PACKED_ENVIRONMENT].CopyFrom(own.parameters[PACKED_ENVIRONMENT])
