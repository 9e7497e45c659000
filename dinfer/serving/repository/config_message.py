"""A Triton config as a message, which has every field's type and default. It is read as text or as JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from dinfer.errors import ModelError, brief
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.repository.text_format import Fields

_PARSERS: dict[int, Callable[[str], Any]] = {
    FieldDescriptor.CPPTYPE_STRING: str,
    FieldDescriptor.CPPTYPE_BOOL: text_format.ParseBool,
    FieldDescriptor.CPPTYPE_FLOAT: text_format.ParseFloat,
    FieldDescriptor.CPPTYPE_DOUBLE: text_format.ParseFloat,
}


def from_fields(fields: Fields) -> ModelConfig:
    """It leaves out fields that it does not know, and raises a ValueError for a wrong value."""
    config = ModelConfig()
    _fill(config, fields)
    return config


def from_json(text: str) -> ModelConfig:
    """Raises a ValueError."""
    try:
        if not text.lstrip().startswith("{"):
            raise ValueError("it is not a JSON object")
        return json_format.Parse(text, ModelConfig())
    except json_format.ParseError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def from_dict(config: Mapping[str, Any]) -> ModelConfig:
    """For one that a Python model has completed."""
    try:
        return from_json(json.dumps(config))
    except ValueError as error:
        raise ModelError(
            f"Its auto_complete_config has made its config invalid: {brief(error, 300)}"
        ) from None


def to_text(config: ModelConfig) -> str:
    return text_format.MessageToString(config)


def _fill(message: Message, fields: Fields) -> None:
    known = message.DESCRIPTOR.fields_by_name
    for key in filter(known.__contains__, fields):
        for value in fields[key]:
            if isinstance(value, dict) != bool(known[key].message_type):
                raise ValueError(
                    f"{key} takes {'a value' if isinstance(value, dict) else 'fields in braces'}"
                )
            if isinstance(value, dict):
                _add_message(getattr(message, key), known[key], value)
            elif known[key].is_repeated:
                getattr(message, key).append(_scalar(known[key], value))
            else:
                setattr(message, key, _scalar(known[key], value))


def _add_message(target: Any, field: Any, fields: Fields) -> None:
    if field.message_type.GetOptions().map_entry:
        _fill(entry := target.GetEntryClass()(), fields)
        if isinstance(entry.value, Message):
            target[entry.key].CopyFrom(entry.value)
        else:
            target[entry.key] = entry.value
    elif field.is_repeated:
        _fill(target.add(), fields)
    else:
        target.SetInParent()
        _fill(target, fields)


def _scalar(field: Any, text: str) -> Any:
    try:
        if field.enum_type:
            return field.enum_type.values_by_number[text_format.ParseEnum(field, text)].number
        if field.cpp_type in _PARSERS:
            return _PARSERS[field.cpp_type](text)
        return text_format.ParseInteger(text, is_signed=text.startswith("-"), is_long=True)
    except (KeyError, ValueError):
        raise ValueError(f"{field.name} cannot be {text[:40]!r}") from None
